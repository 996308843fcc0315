package lab

import (
	"fmt"
	"io"
	"net"
	"net/netip"

	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// EchoPort is where every Host runs Serve.
const EchoPort = 7

// whoAmI is the datagram that is answered with its source instead of an echo.
const whoAmI = "?"

// Serve runs an echo server on a port, for TCP and UDP in both families.
// A TCP connection first gets one line with the source that the server saw.
func (h *Host) Serve(port uint16) {
	h.t.Helper()
	var (
		tcp *net.TCPListener
		udp *net.UDPConn
	)
	h.Must(func() (err error) {
		if tcp, err = net.ListenTCP("tcp", &net.TCPAddr{Port: int(port)}); err != nil {
			return err
		}
		if udp, err = net.ListenUDP("udp", &net.UDPAddr{Port: int(port)}); err != nil {
			return err
		}
		return ipv6.NewPacketConn(udp).SetControlMessage(ipv6.FlagDst, true)
	})
	growBuffer(udp)
	h.mu.Lock()
	h.sockets = append(h.sockets, tcp, udp)
	h.mu.Unlock()
	go echoTCP(tcp)
	go echoUDP(udp)
}

func echoTCP(listener *net.TCPListener) {
	for {
		conn, err := listener.AcceptTCP()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			fmt.Fprintln(conn, unmap(conn.RemoteAddr().(*net.TCPAddr).AddrPort()))
			_, _ = io.Copy(conn, struct{ io.Reader }{conn}) // The client sees any failure.
		}()
	}
}

func echoUDP(conn *net.UDPConn) {
	packet, control := make([]byte, 1<<16), make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	for {
		n, controlLen, _, from, err := conn.ReadMsgUDPAddrPort(packet, control)
		if err != nil {
			return
		}
		reply := packet[:n]
		if string(reply) == whoAmI {
			reply = fmt.Appendln(nil, unmap(from))
		}
		// Sending the packet's information back makes the reply come from the
		// address that was asked. Its interface is left to the routes.
		clear(control[unix.CmsgLen(net.IPv6len):])
		_, _, _ = conn.WriteMsgUDPAddrPort(reply, control[:controlLen], from) // The client sees the loss.
	}
}

func unmap(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap().WithZone(""), a.Port())
}

// growBuffer keeps a slow reader on a busy machine from looking like loss.
func growBuffer(conn *net.UDPConn) {
	const size = 8 << 20
	_ = conn.SetReadBuffer(size) // The most that a user namespace gets.
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, size) })
	}
}
