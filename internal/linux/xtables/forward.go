package xtables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/maphash"
	"sync/atomic"
	"unsafe"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
)

// A ForwardWatch notices changes to one flavour's FORWARD chain, and to nothing
// else: kube-proxy rewrites the chains around it all the time.
type ForwardWatch struct {
	flavor  Flavor
	conn    *nft.Conn
	changed atomic.Bool
	legacy  legacyForward
}

// WatchForward starts a watch, which counts as changed at first.
func (f Flavor) WatchForward(conn *nft.Conn) *ForwardWatch {
	w := &ForwardWatch{flavor: f, conn: conn, legacy: legacyForward{layout: layouts[f.Family], seed: maphash.MakeSeed()}}
	w.changed.Store(true)
	if !f.Legacy {
		conn.Subscribe(nft.Interest{Table: f.Table("filter"), Chains: []string{"FORWARD"}}, func(nft.Change) { w.changed.Store(true) })
	}
	return w
}

// Poll looks at a legacy chain, which sends no events. It takes a few system calls.
func (w *ForwardWatch) Poll() error {
	if !w.flavor.Legacy {
		return nil
	}
	exists, err := hasLegacyTable(w.flavor.Family, "filter")
	if !exists {
		return err
	}
	before := w.legacy.digest
	if err := w.legacy.refresh(); err != nil && !errors.Is(err, unix.EAGAIN) { // EAGAIN: replaced while we read.
		return fmt.Errorf("read the filter table of %s: %w", w.flavor, err)
	}
	if w.legacy.digest != before {
		w.changed.Store(true)
	}
	return nil
}

// Forget makes the next Poll count as a change. Call it after editing the chain:
// if the edit is undone before that Poll, the chain looks as it did at the last.
func (w *ForwardWatch) Forget() { w.legacy.info, w.legacy.digest = [infoSize]byte{}, 0 }

// Changed reports whether the chain has changed since the last call.
func (w *ForwardWatch) Changed() bool { return w.changed.Swap(false) }

// Drops reports whether the chain's policy is DROP; for a legacy chain, as of the last Poll.
func (w *ForwardWatch) Drops() bool {
	if w.flavor.Legacy {
		return w.legacy.drops
	}
	chain, _ := w.flavor.findChain(w.conn, "filter", "FORWARD")
	return chain != nil && chain.Policy != nil && *chain.Policy == nftables.ChainPolicyDrop
}

// The kernel's interface, from linux/netfilter_ipv4/ip_tables.h and its IPv6 twin.
const (
	getInfo    = 64
	getEntries = 65

	infoSize       = 84
	infoFirstRule  = 36 + 4*unix.NF_INET_FORWARD
	infoPolicyRule = 56 + 4*unix.NF_INET_FORWARD
	infoTableSize  = 80
	entriesSize    = 32
	entriesHeader  = 40

	targetName    = 2
	targetVerdict = 32
	verdictDrop   = -1

	// smallTable is the size up to which a table is read at every poll. A larger
	// one is read when its size or the chain's place changes, so that an idle
	// node does no work that grows with the cluster.
	smallTable = 32 << 10
)

// A layout says where an entry's target offset is. The next entry's offset
// follows, then a field and counters that the kernel writes, up to the matches.
type layout struct{ domain, level, offsets, matches int }

var layouts = [2]layout{{unix.AF_INET, unix.SOL_IP, 88, 112}, {unix.AF_INET6, unix.SOL_IPV6, 140, 168}}

// legacyForward is what was last seen of a legacy FORWARD chain.
type legacyForward struct {
	layout
	seed   maphash.Seed
	info   [infoSize]byte
	digest uint64
	drops  bool
}

func (l *legacyForward) refresh() error {
	socket, err := unix.Socket(l.domain, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)

	var info [infoSize]byte
	if err := l.get(socket, getInfo, info[:]); err != nil {
		return err
	}
	field := func(offset int) uint32 { return binary.NativeEndian.Uint32(info[offset:]) }
	size := field(infoTableSize)
	if size > smallTable && info == l.info {
		return nil
	}
	reply := make([]byte, entriesHeader+size)
	binary.NativeEndian.PutUint32(reply[entriesSize:], size)
	if err := l.get(socket, getEntries, reply); err != nil {
		return err
	}
	l.info = info
	l.read(reply[entriesHeader:], int(field(infoFirstRule)), int(field(infoPolicyRule)))
	return nil
}

// get asks about the filter table. The buffer carries the question too, which
// no wrapper of getsockopt allows for.
func (l *legacyForward) get(socket, option int, buffer []byte) error {
	copy(buffer, "filter")
	size := uint32(len(buffer))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(socket), uintptr(l.level), uintptr(option),
		uintptr(unsafe.Pointer(&buffer[0])), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// read digests the entries from first to last, without what moves when other
// chains change or packets pass. The bounds may be those of an earlier table of
// the same size, in which case the next poll reads again.
func (l *legacyForward) read(table []byte, first, last int) {
	var digest maphash.Hash
	digest.SetSeed(l.seed)
	for at := first; at <= last && at+l.matches <= len(table); {
		target := int(binary.NativeEndian.Uint16(table[at+l.offsets:]))
		next := int(binary.NativeEndian.Uint16(table[at+l.offsets+2:]))
		if target < l.matches || next < target+targetVerdict || at+next > len(table) {
			break
		}
		entry := table[at : at+next]
		clear(entry[l.offsets+4 : l.matches])
		if isVerdict := entry[target+targetName] == 0 && next > target+targetVerdict+4; isVerdict {
			verdict := int32(binary.NativeEndian.Uint32(entry[target+targetVerdict:]))
			if l.drops = verdict == verdictDrop; verdict >= 0 { // A jump, to an offset.
				clear(entry[target+targetVerdict:])
			}
		}
		_, _ = digest.Write(entry) // It never fails.
		at += next
	}
	l.digest = digest.Sum64()
}
