package xtables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/smallfile"
)

// A Watch notices changes to one flavour's built-in chain, and to nothing else:
// kube-proxy rewrites the chains around it all the time.
type Watch struct {
	flavor    Flavor
	conn      *nft.Conn
	chain     string
	changed   atomic.Bool
	legacy    legacyChain
	tableList smallfile.Polled
}

// Watch starts a watch, which counts as changed at first. In nftables it also
// covers the other chains that are named.
func (f Flavor) Watch(conn *nft.Conn, table string, point nft.Point, others ...string) *Watch {
	w := &Watch{
		flavor: f, conn: conn, chain: strings.ToUpper(point.String()), tableList: smallfile.Polled{Path: legacyTableList[f.Family]},
		legacy: legacyChain{layout: layouts[f.Family], table: table, point: point, seed: maphash.MakeSeed()},
	}
	w.changed.Store(true)
	if !f.Legacy {
		conn.Subscribe(nft.Interest{Table: f.Table(table), Chains: append(others, w.chain)}, func(nft.Change) { w.changed.Store(true) })
	}
	return w
}

// Poll looks at a legacy chain, which sends no events. It takes a few system calls.
func (w *Watch) Poll() error {
	if !w.flavor.Legacy {
		return nil
	}
	if names, err := parseTableList(w.tableList.Read()); !slices.Contains(names, w.legacy.table) {
		return err
	}
	before := w.legacy.digest
	if err := w.legacy.refresh(); err != nil && !errors.Is(err, unix.EAGAIN) { // EAGAIN: replaced while we read.
		return fmt.Errorf("read the %s table of %s: %w", w.legacy.table, w.flavor, err)
	}
	if w.legacy.digest != before {
		w.changed.Store(true)
	}
	return nil
}

// Forget makes the next Poll count as a change. Call it after editing the chain:
// if the edit is undone before that Poll, the chain looks as it did at the last.
func (w *Watch) Forget() { w.legacy.info, w.legacy.digest = [infoSize]byte{}, 0 }

// Changed reports whether the chain has changed since the last call.
func (w *Watch) Changed() bool { return w.changed.Swap(false) }

// Drops reports whether the chain's policy is DROP; for a legacy chain, as of the last Poll.
func (w *Watch) Drops() bool {
	if w.flavor.Legacy {
		return w.legacy.drops
	}
	chain, _ := w.flavor.findChain(w.conn, w.legacy.table, w.chain)
	return chain != nil && chain.Policy != nil && *chain.Policy == nftables.ChainPolicyDrop
}

// The kernel's interface, from linux/netfilter_ipv4/ip_tables.h and its IPv6 twin.
const (
	getInfo    = 64
	getEntries = 65

	infoSize       = 84
	infoFirstRule  = 36 // And 4 more for each point.
	infoPolicyRule = 56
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

// legacyChain is what was last seen of a legacy chain.
type legacyChain struct {
	layout
	table  string
	point  nft.Point
	seed   maphash.Seed
	info   [infoSize]byte
	digest uint64
	drops  bool
}

func (l *legacyChain) refresh() error {
	var info [infoSize]byte
	if err := l.ask(l.table, getInfo, info[:]); err != nil {
		return err
	}
	size := binary.NativeEndian.Uint32(info[infoTableSize:])
	first, last := l.bounds(info)
	// Every change of a Service changes the size of kube-proxy's nat table.
	oldFirst, oldLast := l.bounds(l.info)
	if size > smallTable && (info == l.info || l.table == "nat" && l.digest != 0 && last-first == oldLast-oldFirst) {
		return nil
	}
	reply := make([]byte, entriesHeader+size)
	binary.NativeEndian.PutUint32(reply[entriesSize:], size)
	if err := l.ask(l.table, getEntries, reply); err != nil {
		return err
	}
	l.info = info
	l.read(reply[entriesHeader:], first, last)
	return nil
}

// bounds returns the offsets of the chain's first rule and of its policy.
func (l *legacyChain) bounds(info [infoSize]byte) (first, last int) {
	return int(binary.NativeEndian.Uint32(info[infoFirstRule+4*l.point:])), int(binary.NativeEndian.Uint32(info[infoPolicyRule+4*l.point:]))
}

// read digests the entries from first to last, without what moves when other
// chains change or packets pass. The bounds may be those of an earlier table of
// the same size, in which case the next poll reads again.
func (l *legacyChain) read(table []byte, first, last int) {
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
