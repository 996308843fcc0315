package firewall_test

import (
	"net"
	"net/netip"
	"testing"
	"time"

	"twill/internal/lab"
)

// A listener takes datagrams and never answers, for traffic that has no way back.
type listener struct {
	t    *testing.T
	conn *net.UDPConn
	addr netip.AddrPort
}

func listen(t *testing.T, host *lab.Host, family lab.Family) *listener {
	l := &listener{t: t}
	host.Must(func() (err error) {
		l.conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(host.IP(family), 0)))
		return err
	})
	t.Cleanup(func() { _ = l.conn.Close() })
	l.addr = l.conn.LocalAddr().(*net.UDPAddr).AddrPort()
	return l
}

func dial(t *testing.T, host *lab.Host, to netip.AddrPort) (conn *net.UDPConn) {
	host.Must(func() (err error) {
		conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
		return err
	})
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// await sends text until it arrives. It returns what else came first, and the sender.
func (l *listener) await(client *net.UDPConn, text string) (others []string, from netip.AddrPort) {
	l.t.Helper()
	buffer := make([]byte, 100)
	lab.Eventually(l.t, func() error {
		_, _ = client.Write([]byte(text)) // A failure shows as silence.
		if err := l.conn.SetReadDeadline(time.Now().Add(100 * time.Millisecond)); err != nil {
			return err
		}
		for {
			n, sender, err := l.conn.ReadFromUDPAddrPort(buffer)
			if from = sender; err != nil || string(buffer[:n]) == text {
				return err
			}
			others = append(others, string(buffer[:n]))
		}
	})
	return others, from
}
