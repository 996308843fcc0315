package lab

import (
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab/vm"
)

// A Stream is one UDP flow to an echo server, of a numbered datagram every
// millisecond or two.
type Stream struct {
	t    T
	conn *net.UDPConn
	halt func() // stops the sender, and waits for it
	// fullSize pads each datagram to its route's MTU.
	fullSize atomic.Bool

	mu      sync.Mutex
	sent    []time.Time // by number
	echoed  map[uint32]bool
	newest  int // the highest number echoed, plus one
	slowest time.Duration
}

// Loss is what a Stream found.
type Loss struct {
	Sent, Lost int
	// Outage spans the longest run of lost datagrams.
	Outage time.Duration
	// First is when the first lost datagram was sent, to look up in a log.
	First time.Time
	// Slowest is the longest round trip. One of seconds shows a machine that is short of CPU.
	Slowest time.Duration
}

// Stream starts a stream, once the server answers.
func (h *Host) Stream(to netip.AddrPort) *Stream {
	h.t.Helper()
	return h.StreamEvery(time.Millisecond, to)
}

// StreamEvery is Stream at another pace. An emulated guest cannot carry several at the full one.
func (h *Host) StreamEvery(pause time.Duration, to netip.AddrPort) *Stream {
	h.t.Helper()
	h.WaitDial("udp", to)
	s := &Stream{t: h.t, echoed: map[uint32]bool{}}
	h.Must(func() (err error) {
		s.conn, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
		return err
	})
	growBuffer(s.conn)

	stop, stopped := make(chan struct{}), make(chan struct{})
	s.halt = sync.OnceFunc(func() { close(stop); <-stopped })
	h.t.Cleanup(func() { s.halt(); _ = s.conn.Close() })
	go s.receive()
	go func() {
		defer close(stopped)
		for {
			start := time.Now()
			s.send()
			select {
			case <-stop:
				return
			case <-time.After(stretch(pause, time.Since(start))):
			}
		}
	}()
	s.WaitFlowing()
	return s
}

// stretch lengthens a pause in a guest that is short of CPU, where a few streams would
// leave the agents none. The kernel takes a datagram all the way within the send.
func stretch(pause, send time.Duration) time.Duration {
	if !vm.Inside() {
		return pause
	}
	return min(max(pause, 20*send), 10*pause)
}

func (s *Stream) send() {
	s.mu.Lock()
	number := uint32(len(s.sent))
	s.sent = append(s.sent, time.Now())
	s.mu.Unlock()
	datagram := make([]byte, max(4, s.size()))
	binary.BigEndian.PutUint32(datagram, number)
	_, _ = s.conn.Write(datagram) // It counts as lost.
}

// FullSize makes each further datagram the largest that its sender need not fragment.
func (s *Stream) FullSize() *Stream {
	s.fullSize.Store(true)
	return s
}

func (s *Stream) size() (payload int) {
	if !s.fullSize.Load() {
		return 0
	}
	level, option, headers := unix.IPPROTO_IP, unix.IP_MTU, IPv4.HeaderLen()+8
	if s.conn.RemoteAddr().(*net.UDPAddr).IP.To4() == nil {
		level, option, headers = unix.IPPROTO_IPV6, unix.IPV6_MTU, IPv6.HeaderLen()+8
	}
	// This fails between a change of route and the next datagram, which is then small.
	if raw, err := s.conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { payload, _ = unix.GetsockoptInt(int(fd), level, option) })
	}
	return payload - headers
}

func (s *Stream) receive() {
	for packet := make([]byte, 4); ; {
		_, err := s.conn.Read(packet)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil { // Otherwise it was an ICMP error.
			number := binary.BigEndian.Uint32(packet)
			s.mu.Lock()
			s.echoed[number] = true
			s.slowest = max(s.slowest, time.Since(s.sent[number]))
			s.newest = max(s.newest, int(number)+1)
			s.mu.Unlock()
		}
	}
}

// WaitFlowing waits for the echo of a datagram sent after the call.
func (s *Stream) WaitFlowing() {
	s.t.Helper()
	s.mu.Lock()
	before := len(s.sent)
	s.mu.Unlock()
	Eventually(s.t, func() error {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.newest <= before {
			return errors.New("the stream to " + s.conn.RemoteAddr().String() + " gets no echo")
		}
		return nil
	})
}

// Halt ends a stream whose loss is of no interest.
func (s *Stream) Halt() { s.halt() }

// Stop ends the stream, gives the last echoes time to arrive, and counts.
func (s *Stream) Stop() Loss {
	s.halt()
	defer s.conn.Close()
	// Pauses are counted, not timed, so a stall of this process uses up only one.
	const pause = 5 * time.Millisecond
	for waited := time.Duration(0); ; waited += pause {
		limit := attempt()
		if !s.caughtUp() {
			limit *= 3 // A process on the way may have stalled, and hold the last ones.
		}
		if loss := s.loss(); loss.Lost == 0 || waited > limit {
			return loss
		}
		time.Sleep(pause)
	}
}

func (s *Stream) caughtUp() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.newest == len(s.sent)
}

func (s *Stream) loss() Loss {
	s.mu.Lock()
	defer s.mu.Unlock()
	loss := Loss{Sent: len(s.sent), Slowest: s.slowest}
	lastGood := s.sent[0]
	for number, at := range s.sent {
		if s.echoed[uint32(number)] {
			lastGood = at
			continue
		}
		if loss.Lost++; loss.Lost == 1 {
			loss.First = at
		}
		loss.Outage = max(loss.Outage, at.Sub(lastGood))
	}
	return loss
}
