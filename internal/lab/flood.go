package lab

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// A Flood is a stream of datagrams in one direction, counted where they arrive.
// It lasts until Stop, or the end of the test.
type Flood struct {
	// Sent includes those that the sender's own kernel refused.
	Sent, Received atomic.Int64

	stopped atomic.Bool
	sending sync.WaitGroup
}

// Stop returns once nothing more is sent.
func (f *Flood) Stop() {
	f.stopped.Store(true)
	f.sending.Wait()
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
	subscriber, publisher, from, _ := h.greet(server, family)
	return h.flood(publisher, subscriber, from, pause)
}

// Converse is Subscribe with a flood of requests too, on the same connection.
func (h *Host) Converse(server *Host, family Family, pause time.Duration) (requests, replies *Flood) {
	h.t.Helper()
	own, theirs, from, to := h.greet(server, family)
	return h.flood(own, theirs, to, pause), h.flood(theirs, own, from, pause)
}

// greet opens a connection over UDP, and returns each end's socket and address as the other sees it.
func (h *Host) greet(server *Host, family Family) (subscriber, publisher *net.UDPConn, from, addr netip.AddrPort) {
	h.t.Helper()
	subscriber, _ = h.listenUDP(family)
	publisher, addr = server.listenUDP(family)
	Eventually(h.t, func() error {
		_, err := subscriber.WriteToUDPAddrPort([]byte("subscribe"), addr)
		if must(h.t, publisher.SetReadDeadline(time.Now().Add(200*time.Millisecond))); err == nil {
			_, from, err = publisher.ReadFromUDPAddrPort(make([]byte, 16))
		}
		return err
	})
	must(h.t, publisher.SetReadDeadline(time.Time{}))
	return subscriber, publisher, from, addr
}

// WaitFastPath waits until a node's fast path carries both directions of some connection over UDP.
func (n *Node) WaitFastPath() {
	n.t.Helper()
	Eventually(n.t, func() error {
		flows, err := n.Twill("flows")
		if err == nil && strings.Count(flows, "\nudp ") < 2 {
			err = errors.New(flows)
		}
		return err
	})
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
	f.sending.Go(func() {
		for ; !f.stopped.Load(); time.Sleep(pause) {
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
	h.t.Cleanup(f.Stop)
	return f
}
