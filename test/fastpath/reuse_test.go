package fastpath_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// reusedPort is the first of the client's ports that tests choose, below those that the kernel does.
const reusedPort, reusedPorts = 20000, 32

func (p *pair) waitPortsFree() {
	p.t.Helper()
	lab.Eventually(p.t, func() error {
		if sockets := p.client.Sh("ss -Hatn sport ge %d and sport lt %d", reusedPort, reusedPort+reusedPorts); sockets != "" {
			return fmt.Errorf("the client still has %s", sockets)
		}
		return nil
	})
}

// Conntrack must take a SYN from a port that has just been used for a new connection.
func TestAPortThatIsUsedAgainIsBalancedAgain(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	backends := []responder{listen(t, p.server.Host), listen(t, p.server.Host)}
	service := p.service(backends[0].at(lab.IPv4))
	p.waitYoung(backends[0], p.client.Host, service, p.nodes...)
	turn := 0
	use := func(play func(client, server *net.TCPConn)) {
		t.Helper()
		turn++
		p.service(backends[turn%2].at(lab.IPv4))
		play(backends[turn%2].open(t, p.client.Host, reusedPort, service))
		p.waitPortsFree()
	}
	// After the other endings, the client keeps its port in TIME_WAIT.
	for _, ending := range []string{"server", "lingering", "reset"} {
		for _, sizes := range [][2]int{{100, 100}, {40_000, 10}, {10, 100_000}} {
			use(func(client, server *net.TCPConn) { exchange{sizes[0], sizes[1], ending}.play(t, client, server) })
		}
	}
	// The client closes after a change to the node, and when the connection is no longer
	// young: before the agent has seen to its entry, and after. As the rounds go on, the
	// port looks busy, and a request to admit one connection finds the next but one.
	for range 4 {
		use(func(client, server *net.TCPConn) { exchange{10, 100_000, "reset"}.play(t, client, server) })
		for _, age := range []time.Duration{260 * time.Millisecond, 600 * time.Millisecond} {
			use(func(client, server *net.TCPConn) {
				old := time.After(age)
				must(t, server.Close())
				p.nodes[0].Sh("ip link add other type bridge; ip link del other")
				<-old
				must(t, client.Close())
			})
		}
	}
	use(func(client, server *net.TCPConn) { exchange{100, 100, "server"}.play(t, client, server) })
}

// A server in TIME_WAIT answers a SYN whose number is too low with its last acknowledgement.
// The client resets that, and only then can it connect.
func TestAClientResetsAServersTimeWait(t *testing.T) {
	t.Parallel()
	for _, age := range []time.Duration{0, 2 * promise} {
		t.Run(fmt.Sprint("after ", age), func(t *testing.T) {
			t.Parallel()
			p := newPair(t, lab.Options{})
			r := listen(t, p.server.Host)
			direct := r.at(lab.IPv4)
			service := p.service(direct)
			// The first number depends on the destination, so about half of a Service's are too low.
			p.client.Sysctl("net/ipv4/tcp_timestamps", "0")
			p.waitYoung(r, p.client.Host, direct, p.nodes...)
			for _, to := range []netip.AddrPort{direct, service} {
				for port := range reusedPorts {
					client, server := r.open(t, p.client.Host, reusedPort+port, to)
					exchange{100, 100, "server"}.play(t, client, server)
				}
				p.waitPortsFree()
				// While it has the entries, which is for ten seconds, NAT chooses other ports.
				for _, n := range p.nodes {
					n.Sh("conntrack -F")
				}
				time.Sleep(age)
			}
			if !strings.Contains(p.client.Sh("nstat -as TcpOutRsts"), "TcpOutRsts") {
				t.Error("the client had nothing to reset")
			}
			p.wantNothingInvalid()
		})
	}
}

func TestAConnectionDoesNotInheritTheFINOfOneThatVanished(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	r, service := p.youngService(p.nodes...)
	client, server := r.open(t, p.client.Host, reusedPort, service)
	must(t, server.CloseWrite())
	_, err := io.Copy(io.Discard, client)
	must(t, err)
	for _, conn := range []*net.TCPConn{client, server} {
		setOption(t, conn, unix.IPPROTO_TCP, unix.TCP_REPAIR, 1) // So it closes without a packet.
		must(t, conn.Close())
	}

	client, server = r.open(t, p.client.Host, reusedPort, service)
	defer client.Close()
	defer server.Close()
	time.Sleep(promise)
	for _, n := range p.nodes {
		must(t, hasLongTimeout(n, client.LocalAddr()))
	}
}
