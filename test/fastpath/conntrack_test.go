package fastpath_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// shortTimeout stands in for conntrack's minutes and days.
const shortTimeout = 8 * time.Second

func (p *pair) shorten(timeouts ...string) {
	for _, n := range p.nodes {
		for _, name := range timeouts {
			n.Sysctl("net/netfilter/nf_conntrack_"+name, fmt.Sprint(shortTimeout.Seconds()))
		}
		// Or a lost entry would be made again from the next packet.
		n.Sysctl("net/netfilter/nf_conntrack_tcp_loose", "0")
	}
	p.restartWith()
}

// entry returns conntrack's line for a client's socket, or "".
func entry(n *lab.Node, socket net.Addr) string {
	table, _ := n.ReadFile("/proc/thread-self/net/nf_conntrack")
	for line := range strings.Lines(table) {
		port := netip.MustParseAddrPort(socket.String()).Port()
		if strings.Contains(line, " "+socket.Network()+" ") && strings.Contains(line, fmt.Sprintf(" sport=%d ", port)) {
			return line
		}
	}
	return ""
}

var secondsLeft = regexp.MustCompile(`tcp +6 (\d+) ESTABLISHED`)

func hasLongTimeout(n *lab.Node, socket net.Addr) error {
	line := entry(n, socket)
	if match := secondsLeft.FindStringSubmatch(line); match != nil {
		if seconds, _ := strconv.Atoi(match[1]); seconds > 3600 {
			return nil
		}
	}
	return fmt.Errorf("conntrack on %s has %q", n, line)
}

// connect makes a TCP connection through a Service, and returns both ends.
func (p *pair) connect() (client, server *net.TCPConn) {
	var listener *net.TCPListener
	p.server.Must(func() (err error) { listener, err = net.ListenTCP("tcp4", nil); return err })
	defer listener.Close()
	service := p.service(netip.AddrPortFrom(p.server.IP(lab.IPv4), listener.Addr().(*net.TCPAddr).AddrPort().Port()))
	conn, err := p.client.DialContext(p.t.Context(), "tcp", service.String())
	must(p.t, err)
	server, err = listener.AcceptTCP()
	must(p.t, err)
	p.t.Cleanup(func() { _, _ = conn.Close(), server.Close() })
	return conn.(*net.TCPConn), server
}

// pour sends one way until the returned function is called. It sends so little
// that the connection stays in the window that conntrack last saw.
func pour(t *testing.T, from, to net.Conn) (stop func()) {
	stopping, stopped := make(chan struct{}), make(chan error)
	go func() {
		var err error
		for message := make([]byte, 1); err == nil; {
			select {
			case <-stopping:
				stopped <- nil
				return
			case <-time.After(4 * time.Millisecond):
			}
			if _, err = from.Write(message); err == nil {
				_, err = io.ReadFull(to, message)
			}
		}
		stopped <- err
	}()
	return func() { close(stopping); must(t, <-stopped) }
}

func TestABusyConnectionOutlivesConntracksTimeouts(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	p.shorten("tcp_timeout_established", "udp_timeout", "udp_timeout_stream")
	chats := startChats(t, p.client, p.service(p.server.Echo(lab.IPv4)))
	waitAllFast(chats, p.nodes...)
	// From here on only the entries that exist lead to the server.
	p.nodes[0].Sh("nft flush chain inet test services")
	time.Sleep(shortTimeout * 5 / 4)
	waitAllFast(chats, p.nodes...)
	for _, c := range chats {
		c.wantNoLoss()
	}
}

// Conntrack sees some data and not its acknowledgement, and so takes the
// connection for a failing one.
func TestAnIdleConnectionKeepsItsLongTimeout(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	p.shorten("tcp_timeout_unacknowledged", "tcp_timeout_max_retrans")
	client, server := p.connect()
	stop := pour(t, client, server)
	waitFast(t, client.LocalAddr(), 2, p.nodes...)
	p.confuseConntrack(client)
	stop()

	time.Sleep(shortTimeout * 5 / 4)
	for _, n := range p.nodes {
		must(t, hasLongTimeout(n, client.LocalAddr()))
	}
	_, err := server.Write([]byte("still there?"))
	must(t, err)
	receive(t, client)
	p.wantNothingInvalid()
}

func TestConnectionsAreLeftFitByAnAgentThatStops(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	agent := p.nodes[0].Agent
	client, server := p.connect()
	stop := pour(t, client, server)
	waitFast(t, client.LocalAddr(), 2, p.nodes[0])
	p.confuseConntrack(client)
	stop()
	agent.Stop()
	must(t, hasLongTimeout(p.nodes[0], client.LocalAddr()))
}

// Conntrack gives UDP its longer timeout once it sees a packet two seconds after the first,
// and counts that from the last packet.
func TestAUDPFlowKeepsItsLongTimeout(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node := p.nodes[0]
	const setting = "net/netfilter/nf_conntrack_udp_timeout_stream"
	node.Sysctl(setting, "1000")
	c := startChat(t, p.client, "udp", p.service(p.server.Echo(lab.IPv4)))
	wantOver := func(seconds int) {
		t.Helper()
		if line := entry(node, c.LocalAddr()); !strings.Contains(line, "ASSURED") || secondsLeftUnder(line, seconds) {
			t.Errorf("conntrack has %q", line)
		}
	}
	c.waitFast(node)
	time.Sleep(3 * time.Second)
	c.waitEchoes(5)
	c.stop()
	wantOver(500)

	// Only the agent can give the entry more than it has now.
	node.Sysctl(setting, "4000")
	node.Agent.Stop()
	wantOver(2000)
}

// A backend dies silently. Its connection's entry must not last for days, or a
// new connection from the same port would hang.
func TestAConnectionWhoseDataGoesUnansweredTimesOut(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	p.shorten("udp_timeout_stream") // Which makes the agent look sooner.
	node := p.nodes[0]
	client, server := p.connect()
	stop := pour(t, client, server)
	waitFast(t, client.LocalAddr(), 2, node)
	send(t, server, client, 100)
	stop()
	send(t, client, server, 1<<20)

	p.server.Sh("nft 'add table ip test; add chain ip test in { type filter hook input priority 0; policy drop; }; add chain ip test out { type filter hook output priority 0; policy drop; }'")
	_, err := client.Write([]byte("anyone?"))
	must(t, err)
	isShort := func() error {
		if line := entry(node, client.LocalAddr()); !strings.Contains(line, " ESTABLISHED ") || !secondsLeftUnder(line, 300) {
			return fmt.Errorf("conntrack has %q", line)
		}
		return nil
	}
	lab.Eventually(t, isShort)

	// It recovers, and then dies again.
	p.server.Sh("nft add table ip test '{ flags dormant; }'")
	receive(t, server)
	lab.Eventually(t, func() error { return hasLongTimeout(node, client.LocalAddr()) })
	p.server.Sh("nft add table ip test")
	_, err = client.Write([]byte("anyone?"))
	must(t, err)
	lab.Eventually(t, isShort)

	node.Agent.Kill()
	node.Agent.Start()
	node.Agent.WaitLog("the fast path is on")
	time.Sleep(promise)
	must(t, isShort())
}

// confuseConntrack has data take the slow path, by its DSCP, and its acknowledgement the fast one.
func (p *pair) confuseConntrack(client net.Conn) {
	setHeader(p.t, client, 0xb8, 64)
	_, err := client.Write(make([]byte, 1))
	must(p.t, err)
}

func TestCloseAndResetReachConntrack(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	for state, end := range map[string]func(client, server *net.TCPConn){
		"TIME_WAIT": func(client, server *net.TCPConn) {
			must(t, client.Close())
			_, err := io.Copy(io.Discard, server)
			must(t, errors.Join(err, server.Close()))
		},
		// Half of the sequence space on, a reset looks older than what conntrack last saw.
		"CLOSE": func(client, server *net.TCPConn) {
			setHeader(t, server, 0xb8, 64) // So that conntrack sees an acknowledgement.
			_, err := server.Write(make([]byte, 100))
			must(t, err)
			receive(t, client)
			flood(t, client, server, 1<<31+1<<27)
			// An agent answers in order, so it has then heard of the flood.
			startChat(t, p.client, "tcp", p.server.Echo(lab.IPv4)).waitFast(p.nodes...)
			must(t, errors.Join(client.SetLinger(0), client.Close(), server.SetReadDeadline(time.Now().Add(lab.Patience))))
			if _, err := server.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
				t.Errorf("the server got %v, not a reset", err)
			}
		},
	} {
		client, server := p.connect()
		stop := pour(t, client, server)
		waitFast(t, client.LocalAddr(), 2, p.nodes...)
		stop()
		end(client, server)
		for _, n := range p.nodes {
			lab.Eventually(t, func() error {
				if line := entry(n, client.LocalAddr()); !strings.Contains(line, " "+state+" ") {
					return fmt.Errorf("want %s, and conntrack on %s has %q", state, n, line)
				}
				return nil
			})
		}
	}
	p.wantNothingInvalid()
}

// flood sends much, and has the kernel discard it unread.
func flood(t *testing.T, from, to *net.TCPConn, size int) {
	buffer, sent := make([]byte, 1<<20), make(chan error, 1)
	go func() {
		var err error
		for left := size; left > 0 && err == nil; left -= len(buffer) {
			_, err = from.Write(buffer)
		}
		sent <- err
	}()
	raw, err := to.SyscallConn()
	must(t, err)
	unread := size
	must(t, raw.Read(func(fd uintptr) bool {
		for unread > 0 {
			n, _, errno := unix.Syscall6(unix.SYS_RECVFROM, fd, 0, 1<<20, unix.MSG_TRUNC, 0, 0)
			if errno != 0 || n == 0 {
				return errno != unix.EAGAIN
			}
			unread -= int(n)
		}
		return true
	}))
	must(t, <-sent)
}
