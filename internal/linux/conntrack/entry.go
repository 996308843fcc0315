package conntrack

import (
	"net/netip"
	"time"
)

// A Tuple is what the packets in one direction of a connection have in common.
// For ICMP, Source's port is the identifier, and Dest's is the type and code.
type Tuple struct {
	Protocol     uint8
	Source, Dest netip.AddrPort
	// Zone is 0 unless the host's rules keep several tables apart.
	Zone uint16
}

// Reversed returns the tuple with its ends swapped.
func (t Tuple) Reversed() Tuple {
	t.Source, t.Dest = t.Dest, t.Source
	return t
}

// An Entry is a tracked connection. Original.Source is the client, and
// Reply.Source is the server that it reached, after any translation.
type Entry struct {
	Original, Reply Tuple
	// ID tells the entry from a later one with the same tuples.
	ID      uint32
	Status  Status
	Timeout time.Duration
	// HasHelper says that a helper, such as FTP's, reads the packets.
	HasHelper bool
	TCPState  TCPState
	// TCPFlags holds those of the original direction, then the reply's.
	TCPFlags [2]TCPFlags
}

// Status is a set of the bits in linux/netfilter/nf_conntrack_common.h.
type Status uint32

// The bits of Status.
const (
	SeenReply Status = 1 << 1
	Assured   Status = 1 << 2
	SourceNAT Status = 1 << 4
	DestNAT   Status = 1 << 5
	SeqAdjust Status = 1 << 6
	Offloaded Status = 1 << 14
)

// TCPState is a state in linux/netfilter/nf_conntrack_tcp.h.
type TCPState uint8

// The states from the end of the handshake to the end of the connection.
const (
	TCPEstablished TCPState = iota + 3
	TCPFinWait
	TCPCloseWait
	TCPLastAck
	TCPTimeWait
)

// TCPFlags is a set of the bits in linux/netfilter/nf_conntrack_tcp.h.
type TCPFlags uint8

// The bits of TCPFlags.
const (
	// TCPCloseInit lets a new connection take the place of a closed one.
	TCPCloseInit TCPFlags = 0x04
	// TCPLiberal accepts packets outside the window.
	TCPLiberal TCPFlags = 0x08
	// TCPUnacknowledged shortens the timeout while data awaits its acknowledgement.
	TCPUnacknowledged TCPFlags = 0x10
	// TCPMaxAckSet has a reset checked against the highest acknowledgement.
	TCPMaxAckSet TCPFlags = 0x20
)

// An Update is a change to an entry. What is zero stays as it is.
type Update struct {
	// Timeout is rounded up to whole seconds.
	Timeout time.Duration
	// TCPFlags replaces the flags that are in TCPFlagsMask, in both directions.
	TCPFlags, TCPFlagsMask TCPFlags
	TCPState               TCPState
}
