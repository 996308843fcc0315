// Package nflog receives the packets that nftables rules send to a log group.
package nflog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	messageConfig = unix.NFNL_SUBSYS_ULOG<<8 | 1

	configCommand, configMode, configTimeout = 1, 2, 4
	commandBind, copyPacket                  = 1, 2

	attributePayload, attributePrefix = 9, 10
)

const (
	// headerBytes covers the ports behind any IPv4 header.
	headerBytes = 64
	// batchHundredths is how long the kernel gathers packets before it wakes the reader.
	batchHundredths = 10
	receiveBuffer   = 2 << 20
)

// A Packet is the start of one that was logged.
type Packet struct {
	// Prefix is the rule's.
	Prefix string
	// Tuple is from its headers. It has ports only for TCP, UDP and SCTP.
	Tuple conntrack.Tuple
}

// A Conn receives one group.
type Conn struct{ socket *netlink.Conn }

// Listen binds to a group, which only one program can do.
func Listen(group uint16) (*Conn, error) {
	socket, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	be := binary.BigEndian
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: configCommand, Data: []byte{commandBind}},
		{Type: configMode, Data: append(be.AppendUint32(nil, headerBytes), copyPacket, 0)},
		{Type: configTimeout, Data: be.AppendUint32(nil, batchHundredths)},
	})
	if err == nil {
		_, err = socket.Execute(netlink.Message{
			Header: netlink.Header{Type: messageConfig, Flags: netlink.Request | netlink.Acknowledge},
			Data:   append(be.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, group), attributes...),
		})
	}
	if err = errors.Join(err, socket.SetReadBuffer(receiveBuffer), socket.SetOption(netlink.NoENOBUFS, true)); err != nil {
		return nil, fmt.Errorf("listen to the NFLOG group %d: %w", group, errors.Join(err, socket.Close()))
	}
	return &Conn{socket}, nil
}

// Close ends the connection, and interrupts Read.
func (c *Conn) Close() error { return c.socket.Close() }

// Read waits for packets. Those that found the buffer full are lost.
func (c *Conn) Read() (packets []Packet, err error) {
	messages, err := c.socket.Receive()
	for _, message := range messages {
		const netfilterHeader = 4
		if len(message.Data) < netfilterHeader {
			continue
		}
		attributes, err := netlink.NewAttributeDecoder(message.Data[netfilterHeader:])
		if err != nil {
			continue
		}
		var packet Packet
		for attributes.Next() {
			switch attributes.Type() {
			case attributePrefix:
				packet.Prefix = attributes.String()
			case attributePayload:
				packet.Tuple = tupleOf(attributes.Bytes())
			}
		}
		if packet.Tuple.Source.Addr().IsValid() {
			packets = append(packets, packet)
		}
	}
	return packets, err
}

// tupleOf returns zero for what is not IP. Behind an IPv6 extension header it has that header's number.
func tupleOf(packet []byte) (t conntrack.Tuple) {
	var source, dest netip.Addr
	var rest []byte
	switch {
	case len(packet) >= 20 && packet[0]>>4 == 4:
		t.Protocol, source, dest = packet[9], netip.AddrFrom4([4]byte(packet[12:])), netip.AddrFrom4([4]byte(packet[16:]))
		rest = packet[min(4*int(packet[0]&0x0f), len(packet)):]
	case len(packet) >= 40 && packet[0]>>4 == 6:
		t.Protocol, source, dest, rest = packet[6], netip.AddrFrom16([16]byte(packet[8:])), netip.AddrFrom16([16]byte(packet[24:])), packet[40:]
	default:
		return t
	}
	if len(rest) < 4 || !HasPorts(t.Protocol) {
		rest = make([]byte, 4)
	}
	t.Source, t.Dest = netip.AddrPortFrom(source, binary.BigEndian.Uint16(rest)), netip.AddrPortFrom(dest, binary.BigEndian.Uint16(rest[2:]))
	return t
}

// HasPorts reports whether a protocol is TCP, UDP or SCTP.
func HasPorts(protocol uint8) bool {
	return protocol == unix.IPPROTO_TCP || protocol == unix.IPPROTO_UDP || protocol == unix.IPPROTO_SCTP
}
