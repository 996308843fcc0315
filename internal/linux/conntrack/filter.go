package conntrack

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// A Filter selects the entries that match all of its fields that are not zero.
// The kernel applies as much of it as it can, and the client applies the rest.
type Filter struct {
	// Family is unix.AF_INET or unix.AF_INET6. The kernel filters by protocol,
	// port and address only if it is given.
	Family   uint8
	Protocol uint8
	// DestPort is the port that the client asked for.
	DestPort uint16
	// Client is the source of the original tuple, and Server that of the reply.
	Client, Server netip.Addr
	// With holds the bits that Status must have, and Without those that it must not.
	With, Without Status
}

func (f Filter) matches(e *Entry) bool {
	return (f.Family == 0 || f.Family == familyOf(e.Original.Source.Addr())) &&
		(f.Protocol == 0 || f.Protocol == e.Original.Protocol) &&
		(f.DestPort == 0 || f.DestPort == e.Original.Dest.Port()) &&
		(!f.Client.IsValid() || f.Client == e.Original.Source.Addr()) &&
		(!f.Server.IsValid() || f.Server == e.Reply.Source.Addr()) &&
		e.Status&f.With == f.With && e.Status&f.Without == 0
}

// The fields of a tuple that the kernel compares, from nf_conntrack_netlink.c.
const (
	compareSource   = 1 << 0
	compareProtocol = 1 << 3
	compareDestPort = 1 << 5
)

// encode asks for the filter. Linux knows that by tuple since 5.8 and that by
// status since 5.15; an older kernel ignores them.
func (f Filter) encode(m *message) {
	if mask := f.With | f.Without; mask != 0 {
		m.uint32(attrStatus, uint32(f.With))
		m.uint32(attrStatusMask, uint32(mask))
	}
	if f.Family == 0 {
		return
	}
	original := f.encodeTuple(m, attrOriginal, f.Client, f.Protocol, f.DestPort)
	reply := f.encodeTuple(m, attrReply, f.Server, 0, 0)
	if original|reply != 0 {
		m.nest(attrFilter, func() {
			m.bytes(filterOriginal, binary.NativeEndian.AppendUint32(nil, original)...)
			m.bytes(filterReply, binary.NativeEndian.AppendUint32(nil, reply)...)
		})
	}
}

func (f Filter) encodeTuple(m *message, kind uint16, source netip.Addr, protocol uint8, destPort uint16) (compared uint32) {
	m.nest(kind, func() {
		// Some kernels compare IPv6 addresses the wrong way round.
		if source.Is4() && f.Family == unix.AF_INET {
			compared |= compareSource
			m.nest(tupleIP, func() { m.bytes(ipSource4, source.AsSlice()...) })
		}
		if protocol == 0 {
			return
		}
		compared |= compareProtocol
		m.nest(tupleProto, func() {
			m.bytes(protoNumber, protocol)
			if destPort != 0 && (protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_UDP) {
				compared |= compareDestPort
				m.uint16(protoDestPort, destPort)
			}
		})
	})
	return compared
}
