package repair_test

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

func TestTheClustersNICIsFoundWhateverTheDefaultRoute(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	nat := c.AddSegment()
	start := func(defaultRoute bool) *lab.Node {
		n := c.AddNode(lab.NodeOptions{Stopped: true})
		nat.Plug(n, "nat0")
		api := c.Outside.IP(lab.IPv4)
		n.Sh("ip route del default; ip route replace %s via %s dev eth0", api, c.Underlay.Gateway(lab.IPv4))
		if defaultRoute {
			n.Sh("ip route add default via %s", nat.Gateway(lab.IPv4))
		}
		n.Agent.Start()
		return n
	}
	first, second, third := start(true), start(true), start(false)
	first.Agent.WaitLog("it holds the Node's InternalIP")
	second.Agent.WaitLog("it routes to the peers")
	first.Agent.Restart()
	first.Agent.WaitLog("already published")
	for _, n := range []*lab.Node{first, second, third} {
		if got := n.Annotation("public-ip"); got != n.IP(lab.IPv4).String() {
			t.Errorf("%s published %s", n.Name, got)
		}
	}
	lab.Mesh(t, first.AddPod(), second.AddPod(), third.AddPod())
}

func TestOnlyPeersSubnetsAreKeptOffTheDefaultRoute(t *testing.T) {
	p := newPair(t)
	p.Outside.Sh(`nft -f - <<EOF
table inet watch {
	counter leaked {}
	chain seen { type filter hook prerouting priority -400
		icmp type { echo-request, echo-reply } accept comment "the agents' probes are the nodes' own traffic"
		icmpv6 type { echo-request, echo-reply } accept
		ip daddr %s counter name leaked; ip6 daddr %s counter name leaked; }
}
EOF`, p.Network(lab.IPv4), p.Network(lab.IPv6))
	leaks := func() bool {
		return !strings.Contains(p.Outside.Run("nft", "list", "counter", "inet", "watch", "leaked"), "packets 0 ")
	}
	tryFrom := func(from *lab.Host, to netip.Addr) {
		t.Helper()
		lab.Eventually(t, func() error { // ICMP errors are rate-limited, and leaks are counted apart.
			if _, err := from.Dial("tcp", netip.AddrPortFrom(to, lab.EchoPort)); !errors.Is(err, unix.EHOSTUNREACH) && !errors.Is(err, unix.ENETUNREACH) {
				return fmt.Errorf("from %s to %s: %v", from, to, err) //nolint:errorlint // err may be nil.
			}
			return nil
		})
	}
	p.a.Agent.Stop()
	p.a.Sh("ip link del flannel.1; ip link del flannel-v6.1")
	for _, family := range lab.DualStack {
		tryFrom(p.podA.Host, p.podB.IP(family))
		tryFrom(p.a.Host, p.podB.IP(family))
	}
	if leaks() {
		t.Fatal("a packet for a peer's pod left by the default route")
	}

	// The site may have a machine in a part of the pod network that no node holds.
	p.a.Agent.Start()
	for _, family := range lab.DualStack {
		machine := p.Subnet(family, 200).Addr().Next()
		p.Outside.Sh("ip address add %s dev lo; ip route add %s via %s", machine, p.a.Subnet(family), p.a.IP(family))
		p.podA.WaitDial("tcp", netip.AddrPortFrom(machine, lab.EchoPort))
	}
	equal(t, "the count of the packets for that machine", true, leaks)
	if rules := p.a.Run("nft", "list", "table", "inet", "twill"); strings.Contains(rules, "absent-pods") {
		t.Errorf("every packet still passes a chain that protects nothing:\n%s", rules)
	}
}

func TestReadyMeansThatEveryPeerIsProgrammed(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode(lab.NodeOptions{Stopped: true})
	const peers = 40
	for i := range peers {
		create(t, c, ghost(c, 100+i))
	}
	n.Agent.Start()
	if got := strings.Count(n.Run("ip", "route", "show", "dev", "flannel.1"), "via"); got != peers {
		t.Errorf("ready with %d of %d routes", got, peers)
	}

	// Another device takes the tunnel's VNI and port, so it cannot come back.
	paused(n, func() { n.Sh("ip link del flannel.1; ip link add rival type vxlan id 1 dstport 8472") })
	unready(t, n, "another vxlan device has the same settings")
	n.Sh("ip link del rival")
	converged(t, c, n)
}

func TestAPodNetworkThatHoldsTheNodesWorks(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Networks: []netip.Prefix{netip.MustParsePrefix("192.168.0.0/16")}})
	far := c.AddSegment()
	near, routed := c.AddNode(), c.AddNode(lab.NodeOptions{Segment: far})
	lab.Mesh(t, near.AddPod(), routed.AddPod())
	lab.Reach(t, near, far.AddHost("server"))
}

func TestANICThatComesUpLateIsTakenUpAgain(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode(lab.NodeOptions{Stopped: true})
	private := c.AddSegment()
	address := private.Plug(n, "eth1")[0]
	n.Agent.Args = append(n.Agent.Args, "--iface=eth1")
	n.Agent.Start()
	n.Agent.Stop()

	n.Agent.Args = n.Agent.Args[:len(n.Agent.Args)-1]
	n.Sh("ip addr flush dev eth1")
	n.Agent.Start()
	n.Sh("ip addr add %s/24 dev eth1", address)
	equal(t, "public-ip", address.String(), func() string { return n.Annotation("public-ip") })
}
