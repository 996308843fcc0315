package conntrack

import (
	"encoding/binary"
	"iter"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_conntrack.h.
const (
	opUpdate, opGet, opDelete = 0, 1, 2

	attrOriginal, attrReply, attrStatus, attrProtoInfo, attrHelper = 1, 2, 3, 4, 5
	attrTimeout, attrID, attrZone, attrFilter, attrStatusMask      = 7, 12, 18, 25, 26

	tupleIP, tupleProto, tupleZone              = 1, 2, 3
	ipSource4, ipDest4, ipSource6, ipDest6      = 1, 2, 3, 4
	protoNumber, protoSourcePort, protoDestPort = 1, 2, 3
	icmpID, icmpType, icmpCode                  = 4, 5, 6
	icmp6ID, icmp6Type, icmp6Code               = 7, 8, 9

	protoInfoTCP                              = 1
	tcpState, tcpOriginalFlags, tcpReplyFlags = 1, 4, 5
	filterOriginal, filterReply               = 1, 2
)

// netfilterHeader is the size of what lies between netlink's header and the attributes.
const netfilterHeader = 4

func familyOf(addr netip.Addr) uint8 {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

func aligned(size int) int { return (size + 3) &^ 3 }

// A message is a request that is being written. Its length and sequence number
// are filled in when it is sent.
type message []byte

func newMessage(operation, flags uint16, family uint8) message {
	m := make(message, unix.NLMSG_HDRLEN+netfilterHeader, 160)
	binary.NativeEndian.PutUint16(m[4:], unix.NFNL_SUBSYS_CTNETLINK<<8|operation)
	binary.NativeEndian.PutUint16(m[6:], unix.NLM_F_REQUEST|flags)
	m[unix.NLMSG_HDRLEN] = family
	return m
}

// messageFor starts a request about one entry. It always names a tuple, since a
// deletion without one empties the table.
func messageFor(operation uint16, t Tuple) message {
	m := newMessage(operation, unix.NLM_F_ACK, familyOf(t.Source.Addr()))
	source, dest := uint16(ipSource6), uint16(ipDest6)
	if t.Source.Addr().Is4() {
		source, dest = ipSource4, ipDest4
	}
	m.nest(attrOriginal, func() {
		m.nest(tupleIP, func() {
			m.bytes(source, t.Source.Addr().AsSlice()...)
			m.bytes(dest, t.Dest.Addr().AsSlice()...)
		})
		m.nest(tupleProto, func() { m.ports(t) })
	})
	if t.Zone != 0 {
		m.uint16(attrZone, t.Zone)
	}
	return m
}

func (m *message) ports(t Tuple) {
	icmp := func(id, kind, code uint16) {
		m.uint16(id, t.Source.Port())
		m.bytes(kind, byte(t.Dest.Port()>>8))
		m.bytes(code, byte(t.Dest.Port()))
	}
	switch m.bytes(protoNumber, t.Protocol); t.Protocol {
	case unix.IPPROTO_ICMP:
		icmp(icmpID, icmpType, icmpCode)
	case unix.IPPROTO_ICMPV6:
		icmp(icmp6ID, icmp6Type, icmp6Code)
	default:
		m.uint16(protoSourcePort, t.Source.Port())
		m.uint16(protoDestPort, t.Dest.Port())
	}
}

func (m *message) bytes(kind uint16, value ...byte) {
	*m = binary.NativeEndian.AppendUint16(*m, uint16(unix.NLA_HDRLEN+len(value)))
	*m = binary.NativeEndian.AppendUint16(*m, kind)
	*m = append(append(*m, value...), make([]byte, aligned(len(value))-len(value))...)
}

func (m *message) uint16(kind, value uint16) {
	m.bytes(kind, binary.BigEndian.AppendUint16(nil, value)...)
}

func (m *message) uint32(kind uint16, value uint32) {
	m.bytes(kind, binary.BigEndian.AppendUint32(nil, value)...)
}

func (m *message) nest(kind uint16, fill func()) {
	start := len(*m)
	m.bytes(kind | unix.NLA_F_NESTED)
	fill()
	binary.NativeEndian.PutUint16((*m)[start:], uint16(len(*m)-start))
}

func (u Update) encode(m *message) {
	if u.Timeout > 0 {
		m.uint32(attrTimeout, uint32((u.Timeout+time.Second-1)/time.Second))
	}
	if u.TCPFlagsMask != 0 || u.TCPState != 0 {
		m.nest(attrProtoInfo, func() {
			m.nest(protoInfoTCP, func() {
				if u.TCPState != 0 {
					m.bytes(tcpState, byte(u.TCPState))
				}
				m.bytes(tcpOriginalFlags, byte(u.TCPFlags), byte(u.TCPFlagsMask))
				m.bytes(tcpReplyFlags, byte(u.TCPFlags), byte(u.TCPFlagsMask))
			})
		})
	}
}

// attributes yields each attribute's type and value, without copying.
func attributes(data []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(data) >= unix.NLA_HDRLEN {
			size, kind := int(binary.NativeEndian.Uint16(data)), binary.NativeEndian.Uint16(data[2:])
			if size < unix.NLA_HDRLEN || size > len(data) || !yield(kind&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER), data[unix.NLA_HDRLEN:size]) {
				return
			}
			data = data[min(aligned(size), len(data)):]
		}
	}
}

// number reads a big-endian number of up to four bytes.
func number(value []byte) (n uint32) {
	for _, b := range value {
		n = n<<8 | uint32(b)
	}
	return n
}

func decodeEntry(data []byte) (e Entry) {
	for kind, value := range attributes(data) {
		switch kind {
		case attrOriginal:
			e.Original.decode(value)
		case attrReply:
			e.Reply.decode(value)
		case attrZone:
			e.Original.Zone, e.Reply.Zone = uint16(number(value)), uint16(number(value))
		case attrID:
			e.ID = number(value)
		case attrStatus:
			e.Status = Status(number(value))
		case attrTimeout:
			e.Timeout = time.Duration(number(value)) * time.Second
		case attrHelper:
			e.HasHelper = true
		case attrProtoInfo:
			for protocol, info := range attributes(value) {
				if protocol == protoInfoTCP {
					e.decodeTCP(info)
				}
			}
		}
	}
	return e
}

func (e *Entry) decodeTCP(data []byte) {
	for kind, value := range attributes(data) {
		switch kind {
		case tcpState:
			e.TCPState = TCPState(number(value))
		case tcpOriginalFlags, tcpReplyFlags:
			e.TCPFlags[kind-tcpOriginalFlags] = TCPFlags(number(value) >> 8) // The rest is a mask.
		}
	}
}

func (t *Tuple) decode(data []byte) {
	var source, dest netip.Addr
	var sourcePort, destPort uint16
	for part, fields := range attributes(data) {
		if part == tupleZone {
			t.Zone = uint16(number(fields))
			continue
		}
		for kind, value := range attributes(fields) {
			switch {
			case part == tupleIP && (kind == ipSource4 || kind == ipSource6):
				source, _ = netip.AddrFromSlice(value)
			case part == tupleIP:
				dest, _ = netip.AddrFromSlice(value)
			case part != tupleProto:
			case kind == protoNumber:
				t.Protocol = uint8(number(value))
			case kind == protoSourcePort || kind == icmpID || kind == icmp6ID:
				sourcePort = uint16(number(value))
			case kind == protoDestPort || kind == icmpCode || kind == icmp6Code:
				destPort |= uint16(number(value))
			case kind == icmpType || kind == icmp6Type:
				destPort |= uint16(number(value)) << 8
			}
		}
	}
	t.Source, t.Dest = netip.AddrPortFrom(source, sourcePort), netip.AddrPortFrom(dest, destPort)
}
