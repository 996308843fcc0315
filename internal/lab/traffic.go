package lab

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"time"

	"twill/subnet"
)

// attempt is how long one connection or ping may take.
func attempt() time.Duration { return Patience / 30 }

// Protocols lists what Dial speaks.
var Protocols = []string{"tcp", "udp"}

// Dial makes one exchange with an echo server over "tcp" or "udp", and returns
// the source address that the server saw.
func (h *Host) Dial(protocol string, to netip.AddrPort) (source netip.Addr, err error) {
	return h.DialWithin(attempt(), protocol, to)
}

// DialWithin is Dial with a time limit of the caller's.
func (h *Host) DialWithin(limit time.Duration, protocol string, to netip.AddrPort) (source netip.Addr, err error) {
	seen, err := h.askSource(time.Now().Add(limit), protocol, to)
	if err != nil {
		return source, fmt.Errorf("%s from %s to %s: %w", protocol, h, to, err)
	}
	return seen.Addr(), nil
}

func (h *Host) askSource(deadline time.Time, protocol string, to netip.AddrPort) (seen netip.AddrPort, err error) {
	conn, err := h.connect(deadline, protocol, to.String())
	if err != nil {
		return seen, err
	}
	defer conn.Close()
	if protocol == "udp" {
		if _, err := io.WriteString(conn, whoAmI); err != nil {
			return seen, err
		}
	}
	line, err := bufio.NewReader(conn).ReadString('\n')
	if err != nil {
		return seen, err
	}
	return netip.ParseAddrPort(strings.TrimSpace(line))
}

func (h *Host) connect(deadline time.Time, network, address string) (net.Conn, error) {
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()
	conn, err := h.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return conn, conn.SetDeadline(deadline)
}

// WaitDial calls Dial until it succeeds.
func (h *Host) WaitDial(protocol string, to netip.AddrPort) (source netip.Addr) {
	h.t.Helper()
	return h.waitDial(h.t, protocol, to)
}

func (h *Host) waitDial(t T, protocol string, to netip.AddrPort) (source netip.Addr) {
	t.Helper()
	// A first packet that was merely early should not cost a whole attempt.
	limit := attempt() / 32
	Eventually(t, func() (err error) {
		limit = min(2*limit, attempt())
		source, err = h.DialWithin(limit, protocol, to)
		return err
	})
	return source
}

// Reach waits until from reaches to over TCP and UDP, in every family that
// both have. Between two pods, it also checks that to sees from's own address.
func Reach(t T, from, to Endpoint) {
	t.Helper()
	_, fromPod := from.(*Pod)
	_, toPod := to.(*Pod)
	shared := false
	for _, family := range subnet.Families {
		own, target := from.host().IP(family), to.host().Echo(family)
		if !own.IsValid() || !target.IsValid() {
			continue
		}
		shared = true
		for _, protocol := range Protocols {
			if seen := from.host().waitDial(t, protocol, target); fromPod && toPod && seen != own {
				t.Fatalf("%s from %s to %s came from %s, not from %s", protocol, from, to, seen, own)
			}
		}
	}
	if !shared {
		t.Fatalf("%s and %s have no family in common", from, to)
	}
}

// Mesh calls Reach from every pod to every other.
func Mesh(t T, pods ...*Pod) {
	t.Helper()
	for _, from := range pods {
		for _, to := range pods {
			if from != to {
				Reach(t, from, to)
			}
		}
	}
}

// Transfer sends size random bytes over TCP to an echo server, and checks that
// they all come back. It finds what only full-size packets find.
func (h *Host) Transfer(to netip.AddrPort, size int) error {
	conn, err := h.connect(time.Now().Add(Patience), "tcp", to.String())
	if err != nil {
		return fmt.Errorf("transfer from %s: %w", h, err)
	}
	defer conn.Close()
	sent, received := make([]byte, size), make([]byte, size)
	rand.Read(sent)
	go func() { _, _ = conn.Write(sent) }() // A failure shows in the read.
	reader := bufio.NewReader(conn)
	if _, err = reader.ReadString('\n'); err == nil {
		_, err = io.ReadFull(reader, received)
	}
	if err == nil && !bytes.Equal(sent, received) {
		err = errors.New("the data came back changed")
	}
	if err != nil {
		return fmt.Errorf("transfer from %s to %s: %w", h, to, err)
	}
	return nil
}
