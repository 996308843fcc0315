package domains

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// A segment is a UDP datagram or a TCP segment.
type segment struct {
	from, to netip.AddrPort
	protocol uint8
	payload  []byte
	// The rest is TCP's.
	flags    uint8
	seq, ack uint32
}

const flagSYN, flagACK = 0x02, 0x10

// parseSegment reads an IP packet. Conntrack has put any fragments together.
func parseSegment(packet []byte) (s segment, ok bool) {
	const ipv4Header, ipv6Header, udpHeader, tcpHeader = 20, 40, 8, 20
	var from, to netip.Addr
	var rest []byte
	switch {
	case len(packet) >= ipv4Header && packet[0]>>4 == 4:
		from, to = netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
		s.protocol, rest = packet[9], packet[min(4*int(packet[0]&0xf), len(packet)):]
	case len(packet) >= ipv6Header && packet[0]>>4 == 6:
		from, to = netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:]))
		s.protocol, rest = packet[6], packet[ipv6Header:]
	}
	be := binary.BigEndian
	switch {
	case s.protocol == unix.IPPROTO_UDP && len(rest) >= udpHeader:
		s.payload = rest[udpHeader:]
	case s.protocol == unix.IPPROTO_TCP && len(rest) >= tcpHeader:
		s.seq, s.ack, s.flags, s.payload = be.Uint32(rest[4:]), be.Uint32(rest[8:]), rest[13], rest[min(4*int(rest[12]>>4), len(rest)):]
	default:
		return segment{}, false
	}
	s.from, s.to = netip.AddrPortFrom(from, be.Uint16(rest)), netip.AddrPortFrom(to, be.Uint16(rest[2:]))
	return s, true
}
