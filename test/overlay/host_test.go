package overlay

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
)

func TestTheSiteMayUsePartOfThePodNetwork(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"vxlan", "host-gw"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack, Backend: backend})
			nodes := c.AddNodes(2)
			n := nodes[0]
			pod := n.AddPod(lab.PodOptions{Ports: []corev1.ContainerPort{{ContainerPort: 80, HostPort: 8080, Protocol: "TCP"}}})
			lab.Mesh(t, pod, nodes[1].AddPod())
			for _, family := range lab.DualStack {
				site := c.Subnet(family, 200)
				server := netip.AddrPortFrom(site.Addr().Next(), lab.EchoPort)
				c.Outside.Sh("ip addr add %s dev lo; ip route add %s via %s", server.Addr(), n.PodCIDRs[family], n.IP(family))
				n.WaitDial("tcp", server)

				// A client there gets a pod's replies.
				c.Outside.Sh("ip route add %s via %[1]s dev %s onlink src %s", n.IP(family), outsideLink(c, n, family), server.Addr())
				want(t, "the client's address", c.Outside.WaitDial("tcp", netip.AddrPortFrom(n.IP(family), 8080)), server.Addr())

				// A route of the operator's opens that part to pods too.
				n.Sh("ip route add %s via %s", site, c.Underlay.Gateway(family))
				want(t, "the pod's address", pod.WaitDial("tcp", server), pod.IP(family))
			}
		})
	}
}

// outsideLink names the link on which the site's router reaches a node.
func outsideLink(c *lab.Cluster, n *lab.Node, family lab.Family) string {
	_, rest, _ := strings.Cut(c.Outside.Sh("ip route get %s", n.IP(family)), " dev ")
	return strings.Fields(rest)[0]
}

func TestAFloatingAddressIsNotPublished(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	first, n := c.AddNode(), c.AddNode(lab.NodeOptions{Stopped: true})
	n.Sh("ip -4 addr flush dev eth0; ip addr add %s/24 dev eth0; ip addr add %s/24 dev eth0; ip route add default via %s",
		c.Underlay.Addr(lab.IPv4, 200), n.IP(lab.IPv4), c.Underlay.Gateway(lab.IPv4))
	n.Agent.Start()
	want(t, "public-ip", n.Annotation("public-ip"), n.IP(lab.IPv4).String())
	podsOn(t, first, n)
}

// Tailscale's layout: a host address on the link, and the peers in table 52.
func TestHostGWFollowsRoutingRules(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: "host-gw", Flags: []string{"--iface=vpn0"}})
	vpn, nodes := c.AddSegment(), c.AddNodes(2, lab.NodeOptions{Stopped: true})
	for i, n := range nodes {
		vpn.Plug(n, "vpn0")
		n.Sh("ip addr flush dev vpn0; ip addr add 100.64.0.%d/32 dev vpn0; ip route add 100.64.0.%d dev vpn0 table 52", 1+i, 2-i)
		n.Agent.Start()
	}
	for _, n := range nodes {
		n.Agent.WaitLog("is not on any of this node's links")
		n.Sh("ip rule add priority 5270 table 52")
	}
	pods := podsOn(t, nodes...)

	// The kernel removes the routes of a link that goes down, and sends no event for them.
	nodes[0].Sh("ip link set vpn0 down; ip link set vpn0 up; ip route add 100.64.0.2 dev vpn0 table 52")
	lab.Mesh(t, pods...)
}

func TestPodsStartWithTheAddressOnLoopback(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: "host-gw", Flags: []string{"--iface=lo"}})
	nodes := c.AddNodes(2, lab.NodeOptions{Stopped: true})
	for _, n := range nodes {
		n.Sh("ip addr add %s/32 dev lo", n.IP(lab.IPv4))
		n.Agent.Start()
	}
	podsOn(t, nodes...)
}

func TestWhatOthersPutOnTheTunnelStays(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	nodes := c.AddNodes(3)
	n := nodes[0]
	const show = "ip -4 addr show flannel.1; ip route show dev flannel.1; ip neigh show dev flannel.1 | sort; bridge fdb show dev flannel.1 | sort"
	others := []string{"198.51.100.7/32", "10.244.200.0/24 via", "10.244.200.0 lladdr", "10.244.201.0 lladdr", "02:00:00:00:00:c8 dst", "02:00:00:00:00:ca dst", "00:00:00:00:00:00 dst"}
	// A machine that was joined by hand, two lone entries, and a flooding one.
	n.Sh(`ip addr add 198.51.100.7/32 dev flannel.1
		bridge fdb add 02:00:00:00:00:c8 dev flannel.1 dst %s self permanent
		ip neigh add 10.244.200.0 lladdr 02:00:00:00:00:c8 dev flannel.1 nud permanent
		ip route add 10.244.200.0/24 via 10.244.200.0 dev flannel.1 onlink
		ip neigh add 10.244.201.0 lladdr 02:00:00:00:00:c9 dev flannel.1 nud permanent
		bridge fdb add 02:00:00:00:00:ca dev flannel.1 dst %[1]s
		bridge fdb append 00:00:00:00:00:00 dev flannel.1 dst %[1]s`, c.Underlay.Addr(lab.IPv4, 200))

	// Each peer that leaves takes its own three entries, and shows that the agent has pruned.
	for i, leave := range []func(*lab.Node){
		(*lab.Node).Unregister,
		func(peer *lab.Node) {
			n.Agent.Stop()
			peer.Unregister()
			n.Sh("ip route flush proto 116")
			n.Agent.Start()
		},
	} {
		peer := nodes[1+i]
		leave(peer)
		lab.Eventually(t, func() error {
			if found := n.Sh(show); strings.Contains(found, peer.PodCIDRs[0].Addr().String()) || strings.Contains(found, peer.IP(lab.IPv4).String()) {
				return fmt.Errorf("%s left entries:\n%s", peer, found)
			}
			return nil
		})
		for _, entry := range others {
			if found := n.Sh(show); !strings.Contains(found, entry) {
				t.Fatalf("%s is gone:\n%s", entry, found)
			}
		}
	}
}

func TestAnAddressOfTheLastNetworkLeavesTheTunnel(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode()
	n.Agent.Stop()
	n.Unregister()
	n.PodCIDRs = []netip.Prefix{netip.MustParsePrefix("10.99.1.0/24")}
	n.Register()
	n.WriteFile(lab.NetConfPath, `{"Network": "10.99.0.0/16"}`)
	n.Agent.Start()
	want(t, "the tunnel's addresses", strings.Join(strings.Fields(n.Sh("ip -4 -br addr show flannel.1"))[2:], " "), "10.99.1.0/32")
}

// A plan that is made again shows in the count of passes that had a change to apply.
func TestOthersRoutesCauseNoWork(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: "host-gw"})
	nodes := c.AddNodes(2)
	podsOn(t, nodes...)
	n := nodes[0]
	passes := func() string {
		metrics, err := n.Get(lab.HealthURL + "/metrics")
		_, rest, found := strings.Cut(metrics, "twill_convergence_seconds_count ")
		if !found {
			t.Fatal(metrics, err)
		}
		return strings.Fields(rest)[0]
	}
	before := passes()
	n.Sh("for i in $(seq 200); do echo route add 198.18.0.$i dev eth0; done | ip -batch -; ip route del %s", nodes[1].PodCIDRs[0])
	n.Agent.WaitLog("msg=repaired kind=route") // Its event came last.
	want(t, "the count of changed plans", passes(), before)
}

func TestSystemdHearsOfAStartFromTheSavedLease(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	n := c.AddNode()
	n.Agent.Stop()
	c.Etcd.Stop()
	n.Sh("rm %s", lab.SubnetEnvPath)
	var socket net.PacketConn
	n.Must(func() (err error) { socket, err = net.ListenPacket("unixgram", "@notify"); return err })
	defer socket.Close()
	n.Agent.Env = append(n.Agent.Env, "NOTIFY_SOCKET=@notify")
	n.Agent.Launch()

	message := make([]byte, 64)
	_ = socket.SetReadDeadline(time.Now().Add(lab.Patience))
	size, _, err := socket.ReadFrom(message)
	if string(message[:size]) != "READY=1" {
		t.Fatalf("systemd heard %q, %v", message[:size], err)
	}
	n.AddPod()
}
