package bench

import (
	"errors"
	"io"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

const trafficPort = 5201

// A workload is a series of exchanges: the client sends some messages, and the
// server answers with one byte. Each end is a thread on blocking sockets, and
// both share one core. The kernel forwards a packet on its sender's time, so a rate
// is for a second of the two threads' CPU time, and other programs matter little.
//
// Sockets last from round to round, so that rounds can be short and many.
type workload struct {
	name, unit string
	// perExchange is what one exchange adds to the figure.
	perExchange    float64
	kind           int
	messages, size int
	connections    int // Zero makes a new one for each exchange.
	exchanges      int // In a round.
	warmUp         time.Duration
	rounds         int
	targets        []Target
}

var (
	nearHost  = AtLeast(0.95, Host)
	tcpStream = workload{
		name: "TCP stream", unit: "Gbit/s", perExchange: 64 * 128 << 10 * 8 / 1e9,
		kind: unix.SOCK_STREAM, messages: 64, size: 128 << 10, connections: 1, exchanges: 8, warmUp: 1500 * time.Millisecond, rounds: 15,
		targets: []Target{AtLeast(1.4, Flannel), nearHost},
	}
	tcpRequests = workload{
		name: "TCP requests", unit: "a second", perExchange: 1,
		kind: unix.SOCK_STREAM, messages: 1, size: 1, connections: 1, exchanges: 1000, warmUp: 1500 * time.Millisecond, rounds: 15,
		targets: []Target{AtLeast(1.7, Flannel), nearHost},
	}
	udpPackets = workload{
		name: "64-byte UDP", unit: "a second", perExchange: 64,
		kind: unix.SOCK_DGRAM, messages: 64, size: 64, connections: 1, exchanges: 50, warmUp: 1500 * time.Millisecond, rounds: 15,
		targets: []Target{AtLeast(1.5, Flannel), nearHost},
	}
	tcpConnections = workload{
		name: "new connections", unit: "a second", perExchange: 1,
		kind: unix.SOCK_STREAM, messages: 1, size: 1, exchanges: 200, warmUp: time.Second, rounds: 31,
		targets: []Target{AtLeast(1, Flannel)},
	}
	// Its rounds are short, or twill would forget the flows while the others take their turns.
	manyFlows = workload{
		name: "UDP requests", unit: "a second", perExchange: 1,
		kind: unix.SOCK_DGRAM, messages: 1, size: 64, connections: meshSide * meshSide, exchanges: 20_000, warmUp: 15 * time.Second, rounds: 3,
	}
)

// meshSide is how many sockets at each end share the flows of manyFlows, since
// a process may not have a socket for each.
const meshSide = 100

// A channel is one end of a flow.
type channel struct {
	socket int
	// peer is nil if the socket is connected.
	peer unix.Sockaddr
}

// A session is a workload's sockets on one route.
type session struct {
	workload
	route
	b                *testing.B
	listener         int
	clients, servers []channel
}

func (w workload) subject(b *testing.B, name string, r route) Subject {
	s := &session{workload: w, route: r, b: b}
	if w.connections == meshSide*meshSide {
		s.openMesh()
	} else {
		s.open()
	}
	// Only twill has anything to learn, but past connections leave state behind for all.
	for start, warm := time.Now(), false; !warm; warm = name != Twill && w.connections > 0 || time.Since(start) > w.warmUp {
		s.round()
	}
	return Subject{name, func() Sample { return Sample{w.name: s.round()} }}
}

func socketAddress(ip netip.Addr, port int) unix.Sockaddr {
	if ip.Is4() {
		return &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	return &unix.SockaddrInet6{Addr: ip.As16(), Port: port}
}

func (s *session) socket() (int, error) {
	domain := unix.AF_INET
	if s.to.Is6() {
		domain = unix.AF_INET6
	}
	return unix.Socket(domain, s.kind|unix.SOCK_CLOEXEC, 0)
}

// keep makes a socket last as long as the benchmark, and fail rather than hang.
func (s *session) keep(socket int, err error) int {
	stopOn(s.b, err)
	s.b.Cleanup(func() { _ = unix.Close(socket) })
	stopOn(s.b, unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 20}))
	return socket
}

func (s *session) bind(h *lab.Host, port int) (socket int) {
	h.Must(func() error {
		socket = s.keep(s.socket())
		anywhere := netip.PrefixFrom(s.to, 0).Masked().Addr()
		return errors.Join(unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Bind(socket, socketAddress(anywhere, port)))
	})
	return socket
}

func (s *session) open() {
	s.listener = s.bind(s.server, trafficPort)
	if s.kind == unix.SOCK_STREAM {
		stopOn(s.b, unix.Listen(s.listener, 128))
	}
	if s.connections == 0 {
		return
	}
	s.client.Must(func() error { s.clients = []channel{{socket: s.keep(s.connect())}}; return nil })
	if s.kind == unix.SOCK_STREAM {
		s.servers = []channel{{socket: s.keep(s.accept())}}
		return
	}
	hello := make([]byte, 1)
	stopOn(s.b, transfer(channel.write, s.clients[0], hello))
	_, client, err := unix.Recvfrom(s.listener, hello, 0)
	stopOn(s.b, err)
	s.servers = []channel{{s.listener, client}}
}

func (s *session) openMesh() {
	var clients, servers [meshSide]int
	for i := range meshSide {
		clients[i], servers[i] = s.bind(s.client, trafficPort+i), s.bind(s.server, trafficPort+i)
	}
	for i, client := range clients {
		for j, server := range servers {
			s.clients = append(s.clients, channel{client, socketAddress(s.to, trafficPort+j)})
			s.servers = append(s.servers, channel{server, socketAddress(s.client.IP(lab.IPv4), trafficPort+i)})
		}
	}
}

func (s *session) connect() (int, error) {
	socket, err := s.socket()
	if err != nil {
		return 0, err
	}
	return socket, unix.Connect(socket, socketAddress(s.to, trafficPort))
}

func (s *session) accept() (socket int, err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		socket, _, err = unix.Accept4(s.listener, unix.SOCK_CLOEXEC)
	}
	return socket, err
}

// round returns the figure for one round.
func (s *session) round() float64 {
	var serving, asking time.Duration
	served := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine, and its affinity too.
		served <- s.play(s.servers, s.accept, channel.read, channel.write, &serving)
	}()
	s.client.Must(func() error { return s.play(s.clients, s.connect, channel.write, channel.read, &asking) })
	stopOn(s.b, <-served)
	return s.perExchange * float64(s.exchanges) / (serving + asking).Seconds()
}

func threadTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // Every kernel has it.
	return time.Duration(used.Nano())
}

// play is one end of a round.
func (s *session) play(channels []channel, fresh func() (int, error), message, answer func(channel, []byte) (int, error), used *time.Duration) error {
	if err := takeLastCore(); err != nil {
		return err
	}
	buffer, start := make([]byte, s.size), threadTime()
	defer func() { *used = threadTime() - start }()
	exchange := func(c channel) error {
		for range s.messages {
			if err := transfer(message, c, buffer); err != nil {
				return err
			}
		}
		return transfer(answer, c, buffer[:1])
	}
	for i := range s.exchanges {
		var err error
		if len(channels) > 0 {
			err = exchange(channels[i%len(channels)])
		} else if socket, failure := fresh(); failure != nil {
			err = failure
		} else {
			err = errors.Join(exchange(channel{socket: socket}), unix.Close(socket))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c channel) read(buffer []byte) (int, error) { return unix.Read(c.socket, buffer) }

func (c channel) write(buffer []byte) (int, error) {
	if c.peer == nil {
		return unix.Write(c.socket, buffer)
	}
	return len(buffer), unix.Sendto(c.socket, buffer, 0, c.peer)
}

// transfer reads or writes all of buffer.
func transfer(call func(channel, []byte) (int, error), c channel, buffer []byte) error {
	for len(buffer) > 0 {
		switch n, err := call(c, buffer); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return err
		case n == 0:
			return io.ErrUnexpectedEOF
		default:
			buffer = buffer[n:]
		}
	}
	return nil
}

// takeLastCore confines the calling thread to one of the cores that it may use.
func takeLastCore() error {
	var cores unix.CPUSet
	if err := unix.SchedGetaffinity(0, &cores); err != nil {
		return err
	}
	for core := 0; cores.Count() > 1; core++ {
		cores.Clear(core)
	}
	return unix.SchedSetaffinity(0, &cores)
}
