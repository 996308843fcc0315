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
	// connections is how many are used in turn. Zero makes a new socket for each exchange.
	connections int
	exchanges   int // In a round.
	rounds      int
}

func requests(kind, size, connections int) workload {
	return workload{
		name: "requests", unit: "a CPU-second", perExchange: 1,
		kind: kind, messages: 1, size: size, connections: connections, exchanges: max(1000, connections), rounds: 15,
	}
}

func (w workload) as(name string, exchanges, rounds int) workload {
	w.name, w.exchanges, w.rounds = name, exchanges, rounds
	return w
}

var (
	tcpStream = workload{
		name: "TCP stream", unit: "Gbit a CPU-second", perExchange: 64 * 128 << 10 * 8 / 1e9,
		kind: unix.SOCK_STREAM, messages: 64, size: 128 << 10, connections: 1, exchanges: 8, rounds: 15,
	}
	udpPackets = workload{
		name: "64-byte UDP", unit: "a CPU-second", perExchange: 64,
		kind: unix.SOCK_DGRAM, messages: 64, size: 64, connections: 1, exchanges: 50, rounds: 15,
	}
	tcpRequests    = requests(unix.SOCK_STREAM, 1, 1).as("one connection", 1000, 15)
	tcpConnections = requests(unix.SOCK_STREAM, 1, 0).as("a connection for each request", 200, 21)
	udpQueries     = requests(unix.SOCK_DGRAM, 64, 0).as("a socket for each query", 200, 21)
)

// meshWidth is how many server sockets share the flows of a UDP workload with many. A
// process may not have two sockets for each.
const meshWidth = 100

// A channel is one end of a flow.
type channel struct {
	socket int
	// peer is nil if the socket is connected.
	peer unix.Sockaddr
	// sender, if not nil, keeps where the last datagram came from, to answer there.
	sender *unix.Sockaddr
}

// A session is a workload's sockets on one route.
type session struct {
	workload
	route
	b                *testing.B
	listener         int
	clients, servers []channel
	// parked holds the sockets of a TCP workload with many.
	parked *parking
}

func (w workload) subject(b *testing.B, name string, r route) Subject {
	s := &session{workload: w, route: r, b: b}
	switch {
	case w.kind == unix.SOCK_DGRAM && w.connections > 1:
		s.openMesh()
	case w.connections > batchSize:
		s.openParked()
	default:
		s.open()
	}
	s.round()
	if name == Twill {
		s.warmUp()
	}
	return Subject{name, func() Sample { return Sample{w.name: s.round()} }}
}

// warmUp gets the flows admitted, which takes some time and some packets. Short connections need no admission.
func (s *session) warmUp() {
	const leastTime, leastRounds = time.Second, 15
	if s.connections == 0 {
		return
	}
	for start, rounds := time.Now(), 0; rounds < leastRounds || time.Since(start) < leastTime; rounds++ {
		s.round()
	}
}

func socketAddress(ip netip.Addr, port int) unix.Sockaddr {
	if ip.Is4() {
		return &unix.SockaddrInet4{Addr: ip.As4(), Port: port}
	}
	return &unix.SockaddrInet6{Addr: ip.As16(), Port: port}
}

func (s *session) socket() (int, error) {
	domain := unix.AF_INET
	if s.to.Addr().Is6() {
		domain = unix.AF_INET6
	}
	return unix.Socket(domain, s.kind|unix.SOCK_CLOEXEC, 0)
}

// keep makes a socket last as long as the benchmark, and fail rather than hang.
func (s *session) keep(socket int, err error) int {
	stopOn(s.b, err)
	s.b.Cleanup(func() { _ = unix.Close(socket) })
	stopOn(s.b, setPatience(socket))
	return socket
}

func setPatience(socket int) error {
	return unix.SetsockoptTimeval(socket, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &unix.Timeval{Sec: 20})
}

func (s *session) bind(h *lab.Host, port int) (socket int) {
	h.Must(func() error {
		socket = s.keep(s.socket())
		anywhere := netip.PrefixFrom(s.to.Addr(), 0).Masked().Addr()
		return errors.Join(unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1), unix.Bind(socket, socketAddress(anywhere, port)))
	})
	return socket
}

func (s *session) open() {
	s.listener = s.bind(s.server, trafficPort)
	if s.kind == unix.SOCK_STREAM {
		stopOn(s.b, unix.Listen(s.listener, 128))
	}
	if s.kind == unix.SOCK_DGRAM {
		s.servers = []channel{{socket: s.listener, sender: new(unix.Sockaddr)}}
	}
	s.client.Must(func() error {
		for range s.connections {
			s.clients = append(s.clients, channel{socket: s.keep(s.connect())})
			if s.kind == unix.SOCK_STREAM {
				s.servers = append(s.servers, channel{socket: s.keep(s.accept())})
			}
		}
		return nil
	})
}

func (s *session) openMesh() {
	var servers [meshWidth]int
	for i := range servers {
		servers[i] = s.bind(s.server, trafficPort+i)
	}
	for i := range s.connections / meshWidth {
		client := s.bind(s.client, trafficPort+i)
		for j, server := range servers {
			s.clients = append(s.clients, channel{socket: client, peer: socketAddress(s.to.Addr(), trafficPort+j)})
			s.servers = append(s.servers, channel{socket: server, peer: socketAddress(s.client.IP(lab.IPv4), trafficPort+i)})
		}
	}
}

// openParked gives each batch a port of its own, since a client has too few to reach one so often.
func (s *session) openParked() {
	s.parked = newParking(s.b)
	for batch := range s.connections / batchSize {
		// On trafficPort, a Service's connections in TIME_WAIT would refuse direct ones.
		port := trafficPort + 1 + batch
		s.to, s.listener = netip.AddrPortFrom(s.to.Addr(), uint16(port)), s.bind(s.server, port)
		stopOn(s.b, unix.Listen(s.listener, 128))
		var clients, servers []channel
		s.client.Must(func() error {
			for range batchSize {
				client, err := s.connect()
				if err != nil {
					return err
				}
				server, err := s.accept()
				if err := errors.Join(err, setPatience(client), setPatience(server)); err != nil {
					return err
				}
				clients, servers = append(clients, channel{socket: client}), append(servers, channel{socket: server})
			}
			return nil
		})
		s.parked.put(clients)
		s.parked.put(servers)
	}
}

func (s *session) connect() (int, error) {
	socket, err := s.socket()
	if err != nil {
		return 0, err
	}
	if s.kind == unix.SOCK_DGRAM {
		err = setPatience(socket) // A datagram may be lost.
	}
	return socket, errors.Join(err, unix.Connect(socket, socketAddress(s.to.Addr(), int(s.to.Port()))))
}

func (s *session) accept() (socket int, err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		socket, _, err = unix.Accept4(s.listener, unix.SOCK_CLOEXEC)
	}
	return socket, err
}

// round returns the figure for one round.
func (s *session) round() float64 {
	var used time.Duration
	if s.parked == nil {
		used = s.exchange(s.clients, s.servers, s.exchanges)
	} else {
		for range s.exchanges / batchSize {
			clients, servers := s.parked.take(), s.parked.take()
			used += s.exchange(clients, servers, batchSize)
			s.parked.put(clients)
			s.parked.put(servers)
		}
	}
	return s.perExchange * float64(s.exchanges) / used.Seconds()
}

// exchange returns the CPU time of both ends.
func (s *session) exchange(clients, servers []channel, count int) time.Duration {
	var serving, asking time.Duration
	served := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine, and its affinity too.
		served <- s.play(servers, count, s.accept, channel.read, channel.write, &serving)
	}()
	s.client.Must(func() error { return s.play(clients, count, s.connect, channel.write, channel.read, &asking) })
	stopOn(s.b, <-served)
	return serving + asking
}

func threadTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used) // Every kernel has it.
	return time.Duration(used.Nano())
}

// play is one end of a round.
func (s *session) play(channels []channel, count int, fresh func() (int, error), message, answer func(channel, []byte) (int, error), used *time.Duration) error {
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
	for i := range count {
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

func (c channel) read(buffer []byte) (n int, err error) {
	if c.sender == nil {
		return unix.Read(c.socket, buffer)
	}
	n, *c.sender, err = unix.Recvfrom(c.socket, buffer, 0)
	return n, err
}

func (c channel) write(buffer []byte) (int, error) {
	if c.sender != nil {
		c.peer = *c.sender
	}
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
