package probe

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

const (
	// A ping is repeated, so that a loss or a first ARP exchange doesn't count.
	pingRounds = 4
	pingWait   = 500 * time.Millisecond
	// Pings go out in bursts that overflow no queue.
	burst, burstGap = 16, 2 * time.Millisecond
	icmpHeader      = 8
	// smallSize fits any link.
	smallSize = 100
)

// A ping is an echo request that must not be fragmented.
type ping struct {
	to netip.Addr
	// size includes the IP header.
	size int
	// oneHop makes the next hop answer, with a reply or with "time exceeded".
	oneHop bool
}

var icmpOf = [2]struct {
	network                                   string
	request, reply, unreachable, timeExceeded icmp.Type
	level, mtuOption, dontFragment, hopOption int
}{
	subnet.IPv4: {
		"ip4:1", ipv4.ICMPTypeEcho, ipv4.ICMPTypeEchoReply, ipv4.ICMPTypeDestinationUnreachable, ipv4.ICMPTypeTimeExceeded,
		unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE, unix.IP_TTL,
	},
	subnet.IPv6: {
		"ip6:58", ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply, ipv6.ICMPTypeDestinationUnreachable, ipv6.ICMPTypeTimeExceeded,
		unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE, unix.IPV6_UNICAST_HOPS,
	},
}

// answers holds who answered each ping: its target, or a host that sent an error about it.
type answers map[ping]netip.Addr

// replied reports whether the ping's own target answered.
func (a answers) replied(p ping) bool { return a[p] == p.to }

// Touch pings an address, which makes the kernel resolve its neighbour.
func Touch(ctx context.Context, to netip.Addr) {
	_, _ = pingAll(ctx, []ping{{to: to, size: smallSize}}) // The caller looks at the neighbour table.
}

// pingAll sends pings, all at once, until each has an answer or time is up. Its
// sockets live only that long, because a raw socket gets a copy of all ICMP.
func pingAll(ctx context.Context, pings []ping) (answers, error) {
	b := &batch{pings: pings, id: rand.IntN(1 << 16), answers: answers{}, answered: map[int]bool{}, complete: make(chan struct{})}
	var readers sync.WaitGroup
	defer readers.Wait()
	var sockets [2]*net.IPConn
	for _, p := range pings {
		family := subnet.FamilyOf(p.to)
		if sockets[family] != nil {
			continue
		}
		socket, err := net.ListenIP(icmpOf[family].network, nil)
		if err == nil {
			defer socket.Close()
			err = setOption(socket, icmpOf[family].level, icmpOf[family].mtuOption, icmpOf[family].dontFragment)
		}
		if err != nil {
			return nil, fmt.Errorf("cannot ping: %w; run twill as root", err)
		}
		sockets[family] = socket
		readers.Go(func() { b.read(socket, family) })
	}
	for range pingRounds {
		unanswered := b.unanswered()
		if len(unanswered) == 0 {
			break
		}
		for i, sequence := range unanswered {
			b.send(sockets[subnet.FamilyOf(pings[sequence].to)], sequence)
			if i%burst == burst-1 {
				time.Sleep(burstGap)
			}
		}
		select {
		case <-b.complete:
		case <-time.After(pingWait):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return b.answers, nil
}

func setOption(socket syscall.Conn, level, option, value int) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) })
	return errors.Join(controlErr, err)
}

// A batch is a set of pings under way. A ping's index is its sequence number.
type batch struct {
	pings []ping
	id    int
	// complete is closed when every ping has an answer.
	complete chan struct{}

	mu       sync.Mutex
	answers  answers
	answered map[int]bool
}

func (b *batch) unanswered() (sequences []int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for sequence := range b.pings {
		if !b.answered[sequence] {
			sequences = append(sequences, sequence)
		}
	}
	return sequences
}

// send counts a ping that cannot be sent as one that got no answer.
func (b *batch) send(socket *net.IPConn, sequence int) {
	const systemDefault = -1
	p := b.pings[sequence]
	family := subnet.FamilyOf(p.to)
	facts := icmpOf[family]
	if p.oneHop {
		_ = setOption(socket, facts.level, facts.hopOption, 1)
		defer func() { _ = setOption(socket, facts.level, facts.hopOption, systemDefault) }()
	}
	body := &icmp.Echo{ID: b.id, Seq: sequence, Data: make([]byte, max(0, p.size-family.HeaderLen()-icmpHeader))}
	if packet, err := (&icmp.Message{Type: facts.request, Body: body}).Marshal(nil); err == nil {
		_, _ = socket.WriteToIP(packet, &net.IPAddr{IP: p.to.AsSlice()})
	}
}

// read notes answers until the socket is closed.
func (b *batch) read(socket *net.IPConn, family subnet.Family) {
	facts, buffer := icmpOf[family], make([]byte, 2*smallSize) // Only the headers matter.
	for {
		n, from, err := socket.ReadFromIP(buffer)
		if err != nil {
			return
		}
		message, err := icmp.ParseMessage(facts.reply.Protocol(), buffer[:n])
		if err != nil {
			continue
		}
		header := buffer[:n]
		switch message.Type {
		case facts.reply:
		case facts.unreachable, facts.timeExceeded:
			header = header[min(n, icmpHeader+family.HeaderLen()):] // It quotes the ping.
		default:
			continue
		}
		if addr, _ := netip.AddrFromSlice(from.IP); len(header) >= icmpHeader && int(binary.BigEndian.Uint16(header[4:])) == b.id {
			b.note(int(binary.BigEndian.Uint16(header[6:])), addr.Unmap())
		}
	}
}

func (b *batch) note(sequence int, from netip.Addr) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if sequence >= len(b.pings) || b.answered[sequence] {
		return
	}
	b.answers[b.pings[sequence]], b.answered[sequence] = from, true
	if len(b.answered) == len(b.pings) {
		close(b.complete)
	}
}
