package fastpath_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
)

// bothWays runs a test with the agents running, and with the agents killed as
// soon as the flows are fast: the test calls the function that it is given then.
func bothWays(t *testing.T, test func(t *testing.T, fast func(*pair))) {
	t.Parallel()
	t.Run("agent up", func(t *testing.T) { t.Parallel(); test(t, func(*pair) {}) })
	t.Run("agent down", func(t *testing.T) {
		t.Parallel()
		test(t, func(p *pair) {
			for _, n := range p.nodes {
				n.Agent.Kill()
			}
		})
	})
}

func TestAServicesEndpointIsReplacedUnderASteadyFlow(t *testing.T) {
	bothWays(t, func(t *testing.T, fast func(*pair)) {
		mode := "nftables"
		if strings.HasSuffix(t.Name(), "down") {
			mode = "iptables"
		}
		p := newPair(t, lab.Options{KubeProxy: mode})
		service, successor := p.AddService(lab.EchoPort, p.server), addBusyPod(t, p.nodes[1])
		tcp, udp := startChat(t, p.client, "tcp", service.Addr(lab.IPv4)), startChat(t, p.client, "udp", service.Addr(lab.IPv4))
		waitAllFast([]*chat{tcp, udp}, p.nodes...)
		fast(p)

		// The old endpoint goes on answering, so only conntrack's entry can move the flow.
		service.SetEndpoints(successor)
		lab.Eventually(t, func() error {
			if received := statistic(successor.Host, "UdpInDatagrams"); received < 50 {
				return fmt.Errorf("the new endpoint has %d datagrams", received)
			}
			return nil
		})
		before := statistic(p.server.Host, "UdpInDatagrams")
		udp.waitEchoes(50)
		if late := statistic(p.server.Host, "UdpInDatagrams") - before; late > 0 {
			t.Errorf("the old endpoint got %d more datagrams", late)
		}
		if p.nodes[0].Agent.Running() {
			udp.waitFast(p.nodes...)
		}
		tcp.wantNoLoss() // A connection stays with its endpoint.
	})
}

func statistic(h *lab.Host, name string) (value int) {
	_, text, _ := strings.Cut(h.Run("nstat", "-asz", name), name)
	_, _ = fmt.Sscan(text, &value)
	return value
}

func TestAPodsAddressIsReusedAtOnce(t *testing.T) {
	bothWays(t, func(t *testing.T, fast func(*pair)) {
		p := newPair(t, lab.Options{})
		c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
		c.waitFast(p.nodes...)
		fast(p)

		address, heir := p.server.IP(lab.IPv4), p.nodes[1].NewPod()
		p.server.Remove()
		heir.Runtime.Args = append(heir.Runtime.Args, [2]string{"IP", address.String()})
		must(t, heir.Add())
		if heir.IP(lab.IPv4) != address {
			t.Fatalf("the new pod has %s, not %s", heir.IP(lab.IPv4), address)
		}
		lab.Reach(t, p.client, heir)
		c.waitEchoes(50)
		if p.nodes[1].Agent.Running() {
			makeBusy(t, heir)
			c.waitFast(p.nodes...)
		}
	})
}

func TestAFirewallRuleStopsAFlow(t *testing.T) {
	bothWays(t, func(t *testing.T, fast func(*pair)) {
		p := newPair(t, lab.Options{})
		c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
		c.waitFast(p.nodes...)
		fast(p)
		for _, n := range p.nodes {
			for _, port := range []string{"dport", "sport"} {
				n.Sh("nft insert rule inet test forward udp %s %d drop", port, lab.EchoPort)
				c.waitSilence()
				n.Sh("nft flush chain inet test forward")
				c.waitEchoes(10)
			}
		}
	})
}

func TestTheUnderlaysNeighbourAndRouteChange(t *testing.T) {
	bothWays(t, func(t *testing.T, fast func(*pair)) {
		p := newPair(t, lab.Options{})
		c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
		c.waitFast(p.nodes...)
		fast(p)

		peer := p.nodes[1].IP(lab.IPv4)
		p.nodes[1].Sh("ip link set eth0 address 02:00:00:00:00:99")
		p.nodes[0].Sh("ip neigh flush dev eth0")
		c.waitEchoes(50)

		p.Outside.Sysctl("net/ipv4/conf/all/send_redirects", "0")
		p.Outside.Sysctl("net/ipv4/conf/eth0/send_redirects", "0")
		p.nodes[0].Sh("ip route add %s via %s", peer, p.Underlay.Gateway(lab.IPv4))
		lab.Eventually(t, func() error {
			if routed := statistic(p.Outside, "IpForwDatagrams"); routed < 50 {
				return fmt.Errorf("the router has forwarded %d packets", routed)
			}
			return nil
		})
	})
}

func TestAPeerLeaves(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t, lab.Options{})
	p := pairOf(t, cluster, cluster.AddNodes(2)...)
	c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	c.waitFast(p.nodes...)
	p.nodes[1].Agent.Kill()
	p.nodes[1].Unregister()
	lab.Eventually(t, func() error {
		if route := p.nodes[0].Sh("ip route show %s", p.nodes[1].Subnet(lab.IPv4)); route != "" {
			return fmt.Errorf("the route is still there: %s", route)
		}
		return nil
	})
	c.waitSilence()
}

func TestThePathsMTUShrinks(t *testing.T) {
	bothWays(t, func(t *testing.T, fast func(*pair)) {
		c := newCluster(t, lab.Options{Families: lab.DualStack, Etcd: true})
		p := pairOf(t, c, c.AddNode(), c.AddNode(lab.NodeOptions{Segment: c.AddSegment()}))
		// Whole segments meet each MTU, as they do on a real wire.
		disableOffload(p.nodes[0].Host, "eth0")
		disableOffload(p.nodes[1].Host, "eth0")
		var chats []*chat
		for _, family := range lab.DualStack {
			chats = append(chats, startChat(t, p.client, "tcp", p.server.Echo(family)))
			chats[len(chats)-1].size.Store(5000)
		}
		waitAllFast(chats, p.nodes...)
		fast(p)

		// First a router's, and then the nodes' own.
		c.Outside.Sh("ip route replace %s dev eth1 mtu lock 1440; ip route replace %s dev eth1 metric 1 mtu lock 1440",
			netip.PrefixFrom(p.nodes[1].IP(lab.IPv4), 32), netip.PrefixFrom(p.nodes[1].IP(lab.IPv6), 128))
		for _, c := range chats {
			c.waitEchoes(20)
		}
		for _, n := range p.nodes {
			n.Sh("ip link set eth0 mtu 1400")
		}
		for _, c := range chats {
			c.waitEchoes(20)
			c.wantNoLoss()
		}
	})
}

func TestAPolicyEndsAFlow(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t, lab.Options{})
	p := pairOf(t, cluster, cluster.AddNodes(2)...)
	const policy = `{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p", "namespace": "default"},
		"spec": {"podSelector": {}, "ingress": [{"ports": [{"protocol": "UDP", "port": %d}]}]}}`
	cluster.API.Apply(fmt.Sprintf(policy, lab.EchoPort))
	c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	c.waitFast(p.nodes...)
	cluster.API.Apply(fmt.Sprintf(policy, lab.EchoPort+1))
	lab.Eventually(t, func() error {
		if _, err := p.nodes[1].Twill("policy", "explain", p.client.IP(lab.IPv4).String(), p.server.IP(lab.IPv4).String(), fmt.Sprint(lab.EchoPort, "/udp")); err == nil {
			return errors.New("the agent has yet to hear of the policy")
		}
		if _, err := p.client.DialWithin(200*time.Millisecond, "udp", p.server.Echo(lab.IPv4)); err == nil {
			return errors.New("the policy is not in force")
		}
		return nil
	})
	c.waitSilence()
}

// Policy's guard drops what its rules have not marked, and a pod's queue lies behind it.
func TestAnIsolatedPodsFlowsAreCarried(t *testing.T) {
	t.Parallel()
	cluster := newCluster(t, lab.Options{})
	p := pairOf(t, cluster, cluster.AddNodes(2)...)
	p.nodes[1].Sh("tc qdisc add dev %s root tbf rate 100mbit burst 64k latency 1s", vethOf(t, p.server))
	r := listen(t, p.server.Host)
	cluster.API.Apply(fmt.Sprintf(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p", "namespace": "default"},
		"spec": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": [{"to": [{"podSelector": {}}]}],
			"ingress": [{"ports": [{"protocol": "UDP", "port": %d}, {"port": %d}]}]}}`, lab.EchoPort, r.at(lab.IPv4).Port()))
	for _, n := range p.nodes {
		lab.Eventually(t, func() error { _, err := n.Exec("ls", "/sys/fs/bpf/twill-policy"); return err })
	}
	c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	c.waitFast(p.nodes...)
	c.waitEchoes(50)
	c.wantNoLoss()
	p.waitYoung(r, p.client.Host, r.at(lab.IPv4), p.nodes...)
	p.waitAnswersCarried(p.client.Host, p.server.Echo(lab.IPv4), p.nodes...)
}

// stranger returns a machine that is no node, with a tunnel to the server that
// looks like the client's node's.
func (p *pair) stranger() *lab.Host {
	stranger := p.Underlay.AddHost("stranger")
	mac := func(n *lab.Node) net.HardwareAddr { return linkOf(p.t, n, "flannel.1").HardwareAddr }
	stranger.Sh(`ip link add tunnel address %s up type vxlan id 1 dstport 8472 remote %s
		ip neighbour add %[3]s lladdr %s dev tunnel; ip route add %[3]s dev tunnel`,
		mac(p.nodes[0]), p.nodes[1].IP(lab.IPv4), p.server.IP(lab.IPv4), mac(p.nodes[1]))
	stranger.Sysctl("net/ipv4/ip_default_ttl", "63")
	return stranger
}

// A packet with the addresses and ports of a fast flow is not of that flow if it
// comes from anywhere else. It meets the node's rules.
func TestOnlyAFlowsOwnSenderSkipsTheRules(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	c.waitFast(p.nodes...)
	const twinSize, twins = 7, 30
	p.server.Sh("nft 'add table inet test; add counter inet test twins; add chain inet test in { type filter hook input priority 0; }; add rule inet test in udp length %d counter name twins'", 8+twinSize)
	sendTwins := func(from *lab.Host) {
		from.Sh("ip address add %s dev lo", p.client.IP(lab.IPv4))
		from.Must(func() error {
			conn, err := net.DialUDP("udp", c.LocalAddr().(*net.UDPAddr), c.RemoteAddr().(*net.UDPAddr))
			for i := 0; i < twins && err == nil; i++ {
				_, err = conn.Write(make([]byte, twinSize))
			}
			_ = conn.Close()
			return err
		})
	}

	// Another pod of the client's node.
	neighbour := addBusyPod(t, p.nodes[0])
	startChat(t, neighbour, "udp", p.server.Echo(lab.IPv4)).waitFast(p.nodes[0])
	p.nodes[0].Sh(`nft 'add table bridge test; add chain bridge test in { type filter hook prerouting priority -300; }
		add rule bridge test in iifname %s ip saddr %s meta mark set 1
		insert rule inet test forward meta mark 1 counter name invalid drop'`, vethOf(t, neighbour), p.client.IP(lab.IPv4))
	sendTwins(neighbour.Host)

	sendTwins(p.stranger())

	c.waitEchoes(20)
	if got := counter(p.nodes[0].Host, "invalid"); got != twins {
		t.Errorf("the node's rule saw %d of the other pod's %d packets", got, twins)
	}
	if got := counter(p.server.Host, "twins"); got > 0 {
		t.Errorf("the server got %d", got)
	}
	c.waitFast(p.nodes...)
	c.wantNoLoss()
}
