package lab

import (
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// A Flood is a stream of datagrams in one direction, counted where they arrive.
// It lasts until the test ends.
type Flood struct {
	// Sent includes those that the sender's own kernel refused.
	Sent, Received atomic.Int64
}

// Flood sends bursts of ten datagrams to a new socket on another host, with a pause between them.
func (h *Host) Flood(to *Host, family Family, pause time.Duration) *Flood {
	sender, _ := h.listenUDP(family)
	receiver, addr := to.listenUDP(family)
	return h.flood(sender, receiver, addr, pause)
}

// Subscribe sends one datagram to a server, which then floods this host with replies.
func (h *Host) Subscribe(server *Host, family Family, pause time.Duration) *Flood {
	h.t.Helper()
	subscriber, _ := h.listenUDP(family)
	publisher, addr := server.listenUDP(family)
	var from netip.AddrPort
	Eventually(h.t, func() error {
		_, err := subscriber.WriteToUDPAddrPort([]byte("subscribe"), addr)
		if must(h.t, publisher.SetReadDeadline(time.Now().Add(200*time.Millisecond))); err == nil {
			_, from, err = publisher.ReadFromUDPAddrPort(make([]byte, 16))
		}
		return err
	})
	return h.flood(publisher, subscriber, from, pause)
}

func (h *Host) listenUDP(family Family) (conn *net.UDPConn, addr netip.AddrPort) {
	h.Must(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(h.IP(family), 0)))
		return err
	})
	h.t.Cleanup(func() { _ = conn.Close() })
	return conn, netip.MustParseAddrPort(conn.LocalAddr().String())
}

func (h *Host) flood(sender, receiver *net.UDPConn, to netip.AddrPort, pause time.Duration) *Flood {
	f := &Flood{}
	var stopped atomic.Bool
	var sending sync.WaitGroup
	sending.Go(func() {
		for ; !stopped.Load(); time.Sleep(pause) {
			for range 10 {
				_, _ = sender.WriteToUDPAddrPort([]byte("x"), to) // A refusal is one more that does not arrive.
				f.Sent.Add(1)
			}
		}
	})
	go func() {
		for buffer := make([]byte, 16); ; f.Received.Add(1) {
			if _, err := receiver.Read(buffer); err != nil {
				return
			}
		}
	}()
	h.t.Cleanup(func() {
		stopped.Store(true)
		sending.Wait()
	})
	return f
}
