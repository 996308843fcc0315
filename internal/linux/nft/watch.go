package nft

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const (
	// eventBuffer holds the events of some 50,000 rules.
	eventBuffer = 16 << 20
	// maxDatagram is the most that the kernel sends at once.
	maxDatagram = 64 << 10
)

// An Interest selects the changes that a subscriber hears of.
type Interest struct {
	Table ID
	// Chains, if given, leaves out all but the table itself, these chains and their rules.
	Chains []string
}

// A Change is what one transaction of another process did to a table.
type Change struct {
	// Program is the name of the process.
	Program string
	// Deleted says that the table went, though it may be back.
	Deleted bool
	// Removed says that anything went: the table, a chain, a rule, a set or an element.
	Removed bool
	// Lost says that events were missed, so nothing is known.
	Lost bool
}

func (c Change) String() string {
	switch {
	case c.Lost:
		return "unknown, because events were lost"
	case c.Deleted:
		return "deleted by " + c.Program
	default:
		return "changed by " + c.Program
	}
}

type subscriber struct {
	Interest
	notify func(Change)
	// pending is what the transaction being read has done so far, if touched.
	pending Change
	touched bool
}

// A watcher reads nftables' events from one socket.
type watcher struct {
	events *netlink.Conn

	subscribersMu sync.Mutex
	subscribers   []*subscriber
	ownPorts      []uint32
}

// listen opens the socket if need be, and filters out the events that own causes.
// The kernel then never queues them, so a large table of ours cannot overflow it.
func (w *watcher) listen(own *netlink.Conn) error {
	w.subscribersMu.Lock()
	defer w.subscribersMu.Unlock()
	w.ownPorts = append(w.ownPorts, own.PID())
	// A datagram holds events of one transaction, each with its sender's port
	// in host order, which the filter loads as big-endian.
	const portOffset = 12
	program := []bpf.Instruction{bpf.LoadAbsolute{Off: portOffset, Size: 4}}
	for _, port := range w.ownPorts {
		loaded := binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, port))
		program = append(program, bpf.JumpIf{Val: loaded, SkipFalse: 1}, bpf.RetConstant{Val: 0})
	}
	filter, err := bpf.Assemble(append(program, bpf.RetConstant{Val: maxDatagram}))
	if err != nil {
		return err
	}
	if w.events != nil {
		return w.events.SetBPF(filter)
	}
	if w.events, err = netlink.Dial(unix.NETLINK_NETFILTER, nil); err != nil {
		return err
	}
	if err := errors.Join(w.events.SetBPF(filter), w.events.SetReadBuffer(eventBuffer), w.events.JoinGroup(unix.NFNLGRP_NFTABLES)); err != nil {
		return errors.Join(err, w.events.Close())
	}
	return nil
}

// Subscribe has notify called, on Run's goroutine and before its wake, after
// each transaction of another process that touches the interest. It must not block.
func (w *watcher) Subscribe(interest Interest, notify func(Change)) {
	w.subscribersMu.Lock()
	defer w.subscribersMu.Unlock()
	w.subscribers = append(w.subscribers, &subscriber{Interest: interest, notify: notify})
}

// Run reads events until ctx ends, and calls wake after any that a table or a
// subscriber heard of.
func (w *watcher) Run(ctx context.Context, wake func()) error {
	raw, err := w.events.SyscallConn()
	if err != nil {
		return fmt.Errorf("watch nftables: %w", err)
	}
	// The deadline cannot be set only if the socket is closed, which ends the read too.
	defer context.AfterFunc(ctx, func() { _ = w.events.SetReadDeadline(time.Now()) })()

	// Nearly all events are kube-proxy's, so they are skipped in place.
	buffer := make([]byte, maxDatagram)
	var readErr error
	lost := false
	err = raw.Read(func(fd uintptr) (done bool) {
		for ctx.Err() == nil {
			var n int
			switch n, readErr = unix.Read(int(fd), buffer); {
			case readErr == nil:
				if w.dispatch(buffer[:n]) {
					wake()
				}
			case errors.Is(readErr, unix.ENOBUFS):
				lost = true
			case errors.Is(readErr, unix.EAGAIN):
				// The kernel drops events unannounced until the queue is empty, so
				// only what is read back from now on can be trusted.
				if lost {
					lost = false
					w.announceLoss()
					wake()
				}
				return false
			default:
				return true
			}
		}
		return true
	})
	if ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("watch nftables: %w", errors.Join(err, readErr))
}

func (w *watcher) announceLoss() {
	w.subscribersMu.Lock()
	defer w.subscribersMu.Unlock()
	for _, s := range w.subscribers {
		s.pending, s.touched = Change{}, false
		s.notify(Change{Lost: true})
	}
}

// dispatch reads a datagram, and reports whether it notified anyone.
func (w *watcher) dispatch(datagram []byte) (notified bool) {
	w.subscribersMu.Lock()
	defer w.subscribersMu.Unlock()
	const headers = unix.NLMSG_HDRLEN + 4 // Netlink's, then netfilter's.
	for len(datagram) >= headers {
		size := int(binary.NativeEndian.Uint32(datagram))
		if size < headers || size > len(datagram) {
			break
		}
		e := event{kind: uint8(binary.NativeEndian.Uint16(datagram[4:])), family: Family(datagram[unix.NLMSG_HDRLEN]), attributes: datagram[headers:size]}
		datagram = datagram[min(padded(size), len(datagram)):]
		for _, s := range w.subscribers {
			notified = s.hear(e) || notified
		}
	}
	return notified
}

// hear notes an event, and notifies once it ends a transaction of interest.
func (s *subscriber) hear(e event) (notified bool) {
	if e.kind == unix.NFT_MSG_NEWGEN {
		if notified = s.touched; notified {
			s.pending.Program = string(e.text(unix.NFTA_GEN_PROC_NAME))
			s.notify(s.pending)
			s.pending, s.touched = Change{}, false
		}
		return notified
	}
	// Every kind of event has its table's name as attribute 1.
	if e.family != s.Table.Family || string(e.text(unix.NFTA_TABLE_NAME)) != s.Table.Name || !s.coversChainOf(e) {
		return false
	}
	s.touched = true
	switch e.kind {
	case unix.NFT_MSG_DELTABLE:
		s.pending.Deleted, s.pending.Removed = true, true
	case unix.NFT_MSG_DELCHAIN, unix.NFT_MSG_DELRULE, unix.NFT_MSG_DELSET, unix.NFT_MSG_DELSETELEM:
		s.pending.Removed = true
	}
	return false
}

func (i Interest) coversChainOf(e event) bool {
	if len(i.Chains) == 0 {
		return true
	}
	var chain []byte
	switch e.kind {
	case unix.NFT_MSG_DELTABLE:
		return true
	case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN:
		chain = e.text(unix.NFTA_CHAIN_NAME)
	case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE:
		chain = e.text(unix.NFTA_RULE_CHAIN)
	}
	return slices.ContainsFunc(i.Chains, func(name string) bool { return name == string(chain) })
}

type event struct {
	kind       uint8
	family     Family
	attributes []byte
}

// text returns a string attribute without copying it.
func (e event) text(kind uint16) []byte {
	for rest := e.attributes; len(rest) >= unix.NLA_HDRLEN; {
		size := int(binary.NativeEndian.Uint16(rest))
		if size < unix.NLA_HDRLEN || size > len(rest) {
			break
		}
		if binary.NativeEndian.Uint16(rest[2:]) == kind {
			return bytes.TrimRight(rest[unix.NLA_HDRLEN:size], "\x00")
		}
		rest = rest[min(padded(size), len(rest)):]
	}
	return nil
}
