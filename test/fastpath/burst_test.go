package fastpath_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// What the programs do for a packet depends on how soon it follows the last. The kernel
// delivers a packet during the call that sends it, so one thread that plays both ends
// never waits for a CPU between two packets. Tests that count packets send them so.

// connectOften makes connections for one small request each, which the server closes first.
func (r responder) connectOften(t *testing.T, from *lab.Host, to netip.AddrPort, count int) {
	t.Helper()
	must(t, r.SetDeadline(time.Now().Add(lab.Patience)))
	from.Must(func() (err error) {
		for i := 0; i < count && err == nil; i++ {
			err = r.connectOnce(to)
		}
		return err
	})
}

// Go's own connect always waits for the poller's thread.
func (r responder) connectOnce(to netip.AddrPort) error {
	domain, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())})
	if to.Addr().Is4() {
		domain, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	client, err := unix.Socket(domain, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(client)
	if err := unix.Connect(client, address); err != nil {
		return err
	}
	server, err := r.AcceptTCP()
	if err != nil {
		return err
	}
	message := make([]byte, 100)
	_, err = unix.Write(client, message)
	if err = errors.Join(err, server.SetDeadline(time.Now().Add(lab.Patience))); err == nil {
		_, err = io.ReadFull(server, message)
	}
	if err == nil {
		_, err = server.Write(message)
	}
	err = errors.Join(err, server.Close())
	for n := 1; n > 0 && err == nil; {
		n, err = unix.Read(client, message)
	}
	return err
}

// exchangeOften sends a message each way, so many times. It must fit the sockets' buffers.
func exchangeOften(t *testing.T, client, server net.Conn, size, count int) {
	t.Helper()
	must(t, errors.Join(client.SetDeadline(time.Now().Add(lab.Patience)), server.SetDeadline(time.Now().Add(lab.Patience))))
	ends, message := [2]net.Conn{client, server}, make([]byte, size)
	for i := range 2 * count {
		_, err := ends[i%2].Write(message)
		must(t, err)
		_, err = io.ReadFull(ends[1-i%2], message)
		must(t, err)
	}
}

var queriesSent atomic.Uint32

// queryOften asks an echo server from many ports at once, none of which has been used lately.
func queryOften(t *testing.T, from *lab.Host, to netip.AddrPort, count int) {
	t.Helper()
	var sockets []net.Conn
	from.Must(func() error {
		for range count {
			socket, err := net.DialUDP("udp", &net.UDPAddr{Port: 10000 + int(queriesSent.Add(1)%20000)}, net.UDPAddrFromAddrPort(to))
			if err != nil {
				return err
			}
			sockets = append(sockets, socket)
			if _, err := socket.Write([]byte("a query")); err != nil {
				return err
			}
		}
		return nil
	})
	for _, socket := range sockets {
		receive(t, socket)
		must(t, socket.Close())
	}
}
