package doctor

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

	"twill/internal/linux/kernel"
	"twill/subnet"
)

const (
	// A ping is repeated, so that a loss or a first ARP exchange doesn't count.
	pingRounds = 4
	pingWait   = 500 * time.Millisecond
	// pingGap keeps a burst from overflowing a queue.
	pingGap    = 100 * time.Microsecond
	icmpHeader = 8
	// smallPing fits any link.
	smallPing = 100
)

// A ping is an echo request of a size, IP header included, that must not be fragmented.
type ping struct {
	to   netip.Addr
	size int
}

var icmpOf = [2]struct {
	network                     string
	request, reply, unreachable icmp.Type
	level, option, dontFragment int
}{
	subnet.IPv4: {"ip4:1", ipv4.ICMPTypeEcho, ipv4.ICMPTypeEchoReply, ipv4.ICMPTypeDestinationUnreachable, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE},
	subnet.IPv6: {"ip6:58", ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply, ipv6.ICMPTypeDestinationUnreachable, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE},
}

// answers holds who answered each ping: its target, or a host that said that
// the target is unreachable.
type answers map[ping]netip.Addr

// replied reports whether the ping's own target answered.
func (a answers) replied(p ping) bool { return a[p] == p.to }

// pingAll sends pings, all at once, until each has a reply or time is up.
func pingAll(ctx context.Context, pings []ping) (answers, error) {
	r := &rally{pings: pings, id: rand.IntN(1 << 16), answers: answers{}, news: make(chan struct{}, 1)}
	var readers sync.WaitGroup
	defer readers.Wait()
	var sockets [2]net.PacketConn
	for _, p := range pings {
		family := subnet.FamilyOf(p.to)
		if sockets[family] != nil {
			continue
		}
		socket, err := listen(ctx, family)
		if err != nil {
			return nil, fmt.Errorf("cannot ping: %w; run twill as root", err)
		}
		defer socket.Close()
		sockets[family] = socket
		readers.Go(func() { r.read(socket, family) })
	}
	for range pingRounds {
		for _, sequence := range r.unanswered() {
			r.send(sockets[subnet.FamilyOf(pings[sequence].to)], sequence)
			time.Sleep(pingGap)
		}
		round, cancel := context.WithTimeout(ctx, pingWait)
		for len(r.unanswered()) > 0 && round.Err() == nil {
			select {
			case <-r.news:
			case <-round.Done():
			}
		}
		cancel()
	}
	return r.answers, ctx.Err()
}

func listen(ctx context.Context, family subnet.Family) (net.PacketConn, error) {
	facts := icmpOf[family]
	config := net.ListenConfig{Control: func(_, _ string, conn syscall.RawConn) error {
		var err error
		return errors.Join(conn.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), facts.level, facts.option, facts.dontFragment)
		}), err)
	}}
	return config.ListenPacket(ctx, facts.network, "")
}

// A rally is a set of pings under way. A ping's index is its sequence number.
type rally struct {
	pings []ping
	id    int
	news  chan struct{}

	mu      sync.Mutex
	answers answers
}

func (r *rally) unanswered() (sequences []int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for sequence, p := range r.pings {
		if !r.answers.replied(p) {
			sequences = append(sequences, sequence)
		}
	}
	return sequences
}

// send counts a ping that cannot be sent as one that got no answer.
func (r *rally) send(socket net.PacketConn, sequence int) {
	p := r.pings[sequence]
	family := subnet.FamilyOf(p.to)
	body := &icmp.Echo{ID: r.id, Seq: sequence, Data: make([]byte, p.size-family.HeaderLen()-icmpHeader)}
	if packet, err := (&icmp.Message{Type: icmpOf[family].request, Body: body}).Marshal(nil); err == nil {
		_, _ = socket.WriteTo(packet, &net.IPAddr{IP: p.to.AsSlice()})
	}
}

// read notes answers until the socket is closed.
func (r *rally) read(socket net.PacketConn, family subnet.Family) {
	facts, buffer := icmpOf[family], make([]byte, 1<<16)
	for {
		n, from, err := socket.ReadFrom(buffer)
		if err != nil {
			return
		}
		message, err := icmp.ParseMessage(facts.reply.Protocol(), buffer[:n])
		if err != nil {
			continue
		}
		header := buffer[:n]
		if message.Type == facts.unreachable {
			header = header[min(n, icmpHeader+family.HeaderLen()):] // It quotes the ping.
		} else if message.Type != facts.reply {
			continue
		}
		if len(header) >= icmpHeader && int(binary.BigEndian.Uint16(header[4:])) == r.id {
			r.note(int(binary.BigEndian.Uint16(header[6:])), kernel.Addr(from.(*net.IPAddr).IP))
		}
	}
}

func (r *rally) note(sequence int, from netip.Addr) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if sequence < len(r.pings) && !r.answers.replied(r.pings[sequence]) {
		r.answers[r.pings[sequence]] = from
	}
	select {
	case r.news <- struct{}{}:
	default:
	}
}
