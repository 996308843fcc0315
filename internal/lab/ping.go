package lab

import (
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

// PingOptions shapes a ping.
type PingOptions struct {
	// Size is that of the whole IP packet, so it compares with an MTU.
	Size int
	// DontFragment makes a packet that is too big fail with unix.EMSGSIZE.
	DontFragment bool
}

var lastPing atomic.Uint32

// Ping sends one ICMP echo request and waits for its reply.
func (h *Host) Ping(to netip.Addr, options ...PingOptions) error {
	if err := h.ping(to, optional(options)); err != nil {
		return fmt.Errorf("ping from %s to %s: %w", h, to, err)
	}
	return nil
}

var icmpOf = [...]struct {
	network            string
	request, reply     icmp.Type
	level, mtuDiscover int
}{
	IPv4: {"ip4:1", ipv4.ICMPTypeEcho, ipv4.ICMPTypeEchoReply, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER},
	IPv6: {"ip6:58", ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER},
}

func (h *Host) ping(to netip.Addr, options PingOptions) error {
	const icmpHeader = 8
	family := subnet.FamilyOf(to)
	protocol := icmpOf[family]
	dialed, err := h.connect(time.Now().Add(attempt()), protocol.network, to.String())
	if err != nil {
		return err
	}
	defer dialed.Close()
	conn := dialed.(*net.IPConn)

	discover := unix.IP_PMTUDISC_DONT // IPv6's constants have the same values.
	if options.DontFragment {
		discover = unix.IP_PMTUDISC_DO
	}
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), protocol.level, protocol.mtuDiscover, discover) })
	if err != nil {
		return err
	}

	echo := &icmp.Echo{ID: int(uint16(lastPing.Add(1))), Data: make([]byte, max(0, options.Size-family.HeaderLen()-icmpHeader))}
	packet, err := (&icmp.Message{Type: protocol.request, Body: echo}).Marshal(nil)
	if err != nil {
		return err
	}
	if _, err := conn.Write(packet); err != nil {
		return err
	}
	for packet = make([]byte, 1<<16); ; {
		n, _, err := conn.ReadFromIP(packet)
		if err != nil {
			return err
		}
		message, err := icmp.ParseMessage(protocol.reply.Protocol(), packet[:n])
		if err == nil && message.Type == protocol.reply && message.Body.(*icmp.Echo).ID == echo.ID {
			return nil
		}
	}
}
