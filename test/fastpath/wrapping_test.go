package fastpath_test

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"twill/internal/lab"
)

// burst is how many short connections are made at a time. In each the client
// sends four segments or more, of which one is a FIN, and the server three.
const burst = 100

func (p *pair) connectOften(family lab.Family) {
	p.t.Helper()
	r := listen(p.t, p.server.Host)
	r.connectOften(p.t, p.client.Host, r.at(family), burst)
}

// waitWrapping waits until the server's node does the tunnel's work for short
// connections, both ways, and still shows netfilter their handshakes.
func (p *pair) waitWrapping(family lab.Family) {
	p.t.Helper()
	node := p.nodes[1]
	lab.Eventually(p.t, func() error {
		inner, in, out := counter(node.Host, "forwarded"), counter(node.Host, "tunnel-in"), counter(node.Host, "tunnel-out")
		p.connectOften(family)
		inner, in, out = counter(node.Host, "forwarded")-inner, counter(node.Host, "tunnel-in")-in, counter(node.Host, "tunnel-out")-out
		// The device gets 32 frames a second each way.
		if inner < 3*burst || in > burst || out > burst {
			return fmt.Errorf("of %d connections, netfilter saw %d packets, and %d and %d of the tunnel's coming and going", burst, inner, in, out)
		}
		return nil
	})
}

// What the node's stack gets from the VXLAN device must be what the wire
// brought, byte for byte, whoever unwraps it. A helper keeps short connections on the slow path.
func TestFramesAreUnwrappedAsTheDeviceWould(t *testing.T) {
	bothAttachments(t, func(t *testing.T, flags ...string) {
		p := newPair(t, lab.Options{Families: lab.DualStack, Flags: flags})
		for _, n := range p.nodes {
			disableOffload(n.Host, "eth0")
		}
		node := p.nodes[1]
		node.Sh(`nft 'add ct helper inet test ftp { type "ftp" protocol tcp; }; add rule inet test forward tcp dport 21 ct helper set "ftp"'`)
		for family, device := range tunnels {
			p.waitWrapping(family)
			lab.Eventually(t, func() error {
				unwrapped := capture(t, node.Host, device, tcpFrame)
				wire := capture(t, node.Host, "eth0", tcpFrame)
				before := counter(node.Host, "tunnel-in")
				p.connectOften(family)
				brought, got := wire(), unwrapped()
				if slow := counter(node.Host, "tunnel-in") - before; len(brought) < slow+burst {
					return fmt.Errorf("the device unwrapped %d of %d frames", slow, len(brought))
				}
				// The last frame may have been between the two as the captures ended.
				if missing := slices.DeleteFunc(brought, func(frame string) bool { return slices.Contains(got, frame) }); len(missing) > 0 {
					return fmt.Errorf("%s never got %q", device, missing)
				}
				return nil
			})
		}
		p.wantNoBadChecksums()
		p.wantNothingInvalid()
	})
}

// Untracked datagrams are never admitted, so only their wrapping is fast. It must be
// the device's own, down to the source port, on Flannel's device as on twill's.
func TestBothPathsWrapAlike(t *testing.T) {
	t.Parallel()
	c := newCluster(t, lab.Options{Families: lab.DualStack, Etcd: true})
	adopter := c.AddNode(lab.NodeOptions{Stopped: true})
	for family, device := range tunnels {
		adopter.Sh("ip link add %s type vxlan id 1 dev eth0 local %s dstport 8472 nolearning udpcsum", device, adopter.IP(family))
	}
	adopter.Agent.Start()
	if settings := adopter.Sh("ip -d link show flannel.1"); !strings.Contains(settings, "srcport 0 0") {
		t.Fatalf("the device was not adopted: %s", settings)
	}
	p := pairOf(t, c, adopter, c.AddNode())
	for _, n := range p.nodes {
		disableOffload(n.Host, "eth0")
		n.Sh(`nft 'add chain inet test raw { type filter hook prerouting priority raw; }
			add rule inet test raw udp dport %[1]d notrack; add rule inet test raw udp sport %[1]d notrack'`, lab.EchoPort)
	}

	const repeats = 60
	var wantAlike []func()
	for family := range tunnels {
		conn := dial(t, p.client.Host, "udp", p.server.Echo(family))
		var fast map[string][]string
		lab.Eventually(t, func() error {
			before := []int{counter(p.nodes[0].Host, "tunnel-out"), counter(p.nodes[1].Host, "tunnel-out")}
			fast = p.play(conn, repeats)
			for i, place := range []string{"server's node", "client's node"} {
				if slow := counter(p.nodes[i].Host, "tunnel-out") - before[i]; slow > len(fast[place])-repeats {
					return fmt.Errorf("the device on %s wrapped %d packets, and %d whole datagrams arrived", p.nodes[i], slow, len(fast[place]))
				}
			}
			return nil
		})
		wantAlike = append(wantAlike, func() {
			if diff := cmp.Diff(p.play(conn, repeats), fast); diff != "" {
				t.Errorf("to %s (-slow +fast):\n%s", conn.RemoteAddr(), diff)
			}
		})
	}
	p.restartWith("--fast-path=off")
	for _, check := range wantAlike {
		check()
	}
	p.wantNoBadChecksums()
}

func TestARuleAboutTheTunnelStopsShortConnections(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node := p.nodes[1]
	// SYNs have to keep coming, or the cached actions would lapse anyway.
	for chain, victim := range map[string]*lab.Pod{"input": p.server, "output": p.client} {
		p.waitWrapping(lab.IPv4)
		rule := node.Sh("nft --echo --handle insert rule inet test %s udp dport 8472 drop", chain)
		lab.Eventually(t, func() error {
			before := statistic(victim.Host, "TcpInSegs")
			for range burst {
				_, _ = p.client.DialWithin(5*time.Millisecond, "tcp", p.server.Echo(lab.IPv4))
			}
			if got := statistic(victim.Host, "TcpInSegs") - before; got > 0 {
				return fmt.Errorf("%s got %d segments past a rule in %s", victim, got, chain)
			}
			return nil
		})
		_, handle, _ := strings.Cut(rule, "# handle ")
		node.Sh("nft delete rule inet test %s handle %s", chain, strings.Fields(handle)[0])
	}
}

func TestOnlyAPeersSYNsAreUnwrapped(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	const port = 1000
	p.server.Sh("nft 'add table inet test; add counter inet test syns; add chain inet test in { type filter hook input priority 0; }; add rule inet test in tcp dport %d counter name syns'", port)
	stranger := p.stranger()
	lab.Eventually(t, func() error {
		p.waitWrapping(lab.IPv4)
		for range 10 {
			_, _ = stranger.DialWithin(5*time.Millisecond, "tcp", netip.AddrPortFrom(p.server.IP(lab.IPv4), port))
		}
		if strings.Contains(p.nodes[1].Run("nft", "list", "counter", "inet", "twill", "strangers-dropped"), "packets 0 ") {
			return errors.New("the tunnel's filter has dropped nothing")
		}
		return nil
	})
	if got := counter(p.server.Host, "syns"); got > 0 {
		t.Errorf("the server got %d", got)
	}
}
