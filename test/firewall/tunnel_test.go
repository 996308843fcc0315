package firewall_test

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"twill/internal/lab"
	"twill/internal/subsystem/tunnelfilter"
	"twill/subnet"
)

const vxlanPort = 8472

// An intruder is a host with a VXLAN device of its own that leads to a pod.
type intruder struct {
	*listener
	flow *net.UDPConn
}

// intrude has a host wrap datagrams for a pod, and send them from one address to another.
func intrude(t *testing.T, host *lab.Host, pod *lab.Pod, from netip.Addr, to netip.AddrPort) intruder {
	family, device := lab.IPv4, "flannel.1"
	if to.Addr().Is6() {
		family, device = lab.IPv6, "flannel-v6.1"
	}
	link, err := pod.Node.Netlink().LinkByName(device)
	if err != nil {
		t.Fatal(err)
	}
	// The inner source is a made-up pod's.
	inner := [...]string{"10.244.250.9", "fd00:244:0:fa::9"}[family]
	host.Sh(`ip link del vx%[1]s 2>/dev/null || true
		ip addr show to %[2]s | grep -q . || ip addr add %[2]s dev lo
		ip link add vx%[1]s type vxlan id 1 local %[2]s remote %[3]s dstport %[4]d
		ip link set vx%[1]s addrgenmode none up
		ip addr add %[5]s dev vx%[1]s
		ip neigh add %[6]s lladdr %[7]s dev vx%[1]s
		ip route add %[6]s dev vx%[1]s`,
		family, from, to.Addr(), to.Port(), inner, pod.IP(family), link.Attrs().HardwareAddr)
	l := listen(t, pod.Host, family)
	return intruder{l, dial(t, host, l.addr)}
}

func (i intruder) wantIn() { i.t.Helper(); i.await(i.flow, "let in") }

// wantDropped sends until a node counts a drop, and checks that nothing arrived.
func (i intruder) wantDropped(pod *lab.Pod, node *lab.Node, count func(tunnelfilter.Drops) uint64) {
	i.t.Helper()
	before := count(readDrops(node))
	lab.Eventually(i.t, func() error {
		_, _ = i.flow.Write([]byte("kept out")) // A failure shows as no count.
		if drops := readDrops(node); count(drops) == before {
			return fmt.Errorf("%s counts no drop: %+v", node, drops)
		}
		return nil
	})
	if arrived, _ := i.await(dial(i.t, pod.Host, i.addr), "from inside"); slices.Contains(arrived, "kept out") {
		i.t.Error("a packet was counted as dropped, but got in")
	}
}

func strangerDrops(d tunnelfilter.Drops) uint64 { return d.Strangers.Packets }
func podDrops(d tunnelfilter.Drops) uint64      { return d.Pods.Packets }

func tunnelOf(addr netip.Addr) netip.AddrPort { return netip.AddrPortFrom(addr, vxlanPort) }

func TestStrangersAreKeptOutOfTheTunnel(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack, NetConf: `{"TunnelSources": ["192.168.50.200/31", "fd00:50::200"]}`})
	nodes := c.AddNodes(2)
	node, pod := nodes[0], nodes[0].AddPod()
	lab.Mesh(t, pod, nodes[1].AddPod())
	stranger := c.Underlay.AddHost("stranger")
	listed := [...]netip.Addr{netip.MustParseAddr("192.168.50.201"), netip.MustParseAddr("fd00:50::200")}

	for _, family := range lab.DualStack {
		tunnel := tunnelOf(node.IP(family))
		intrude(t, stranger, pod, stranger.IP(family), tunnel).wantDropped(pod, node, strangerDrops)
		intrude(t, stranger, pod, listed[family], tunnel).wantIn()
	}
	var senders []netip.Addr
	for _, sender := range readDrops(node).Senders {
		senders = append(senders, sender.Addr)
	}
	if slices.SortFunc(senders, netip.Addr.Compare); !slices.Equal(senders, stranger.IPs) {
		t.Errorf("the senders are %v, want %v", senders, stranger.IPs)
	}

	// Another overlay on the same port is not ours to filter.
	for i, end := range [][2]*lab.Host{{node.Host, stranger}, {stranger, node.Host}} {
		end[0].Sh("ip link add other type vxlan id 2 remote %s dstport %d; ip addr add 172.30.0.%d/24 dev other; ip link set other up", end[1].IP(lab.IPv4), vxlanPort, i+1)
	}
	stranger.WaitDial("tcp", netip.MustParseAddrPort("172.30.0.1:7"))

	before := readDrops(node).Strangers
	node.Agent.Restart()
	if after := readDrops(node).Strangers; after.Packets < before.Packets {
		t.Errorf("a restart took the count from %v to %v", before, after)
	}
}

func TestAllowedSourcesFollowTheNodes(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	nodes := c.AddNodes(2)
	node, peer, pod := nodes[0], nodes[1], nodes[0].AddPod()
	secondNIC := c.Underlay.AddHost("second")
	second := secondNIC.IP(lab.IPv4)
	i := intrude(t, secondNIC, pod, second, tunnelOf(node.IP(lab.IPv4)))
	i.wantDropped(pod, node, strangerDrops)

	status := fmt.Appendf(nil, `{"status": {"addresses": [{"type": "InternalIP", "address": %q}, {"type": "ExternalIP", "address": %q}]}}`, peer.IP(lab.IPv4), second)
	if _, err := c.Kube.CoreV1().Nodes().Patch(t.Context(), peer.Name, types.MergePatchType, status, metav1.PatchOptions{}, "status"); err != nil {
		t.Fatal(err)
	}
	i.wantIn()

	c.API.Cut()
	node.Agent.Kill()
	node.Sh("nft flush chain inet twill masquerading")
	node.Agent.Launch()
	waitOutput(t, node, "nft list chain inet twill masquerading", "masquerade", true) // It has rewritten the table.
	i.await(i.flow, "during an outage")

	peer.Remove()
	c.API.Restore()
	waitOutput(t, node, "nft list set inet twill peers-ipv4", second.String(), false)
	i.wantDropped(pod, node, strangerDrops)
}

func TestAuditOnlyCountsAndOffDoesNot(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	for mode, counts := range map[string]bool{"audit": true, "off": false} {
		node, stranger := c.AddNode(lab.NodeOptions{Flags: []string{"--tunnel-filter=" + mode}}), c.Underlay.AddHost(mode)
		intrude(t, stranger, node.AddPod(), stranger.IP(lab.IPv4), tunnelOf(node.IP(lab.IPv4))).wantIn()
		if drops := readDrops(node); drops.Audited.Packets > 0 != counts || len(drops.Senders) > 0 != counts || drops.Strangers.Packets > 0 {
			t.Errorf("%s: counted %+v", mode, drops)
		}
	}
}

func TestPodsCannotSendIntoTheTunnel(t *testing.T) {
	t.Parallel()
	// With the source filter off, only the rules about pods stand in the way.
	c := lab.New(t, lab.Options{Families: lab.DualStack, Flags: []string{"--tunnel-filter=off"}})
	nodes := c.AddNodes(2)
	home, away := nodes[0], nodes[1]
	sender, neighbour, remote := home.AddPod(), home.AddPod(), away.AddPod()
	lab.Reach(t, sender, remote)
	unlisted := c.Underlay.Plug(away, "eth1")

	for _, family := range lab.DualStack {
		own, forged := sender.IP(family), c.Underlay.Addr(family, 99)
		// A Service that leads to the tunnel, as kube-proxy would write it.
		service := netip.AddrPortFrom(c.Outside.IP(family), 53)
		home.Sh(`nft 'add table %[1]s proxy; add chain %[1]s proxy in { type nat hook prerouting priority -100; }; add rule %[1]s proxy in udp dport 53 dnat to %[2]s'`,
			[...]string{"ip", "ip6"}[family], tunnelOf(away.IP(family)))

		for _, try := range []struct {
			name    string
			target  *lab.Pod
			from    netip.Addr
			to      netip.AddrPort
			dropper *lab.Node
		}{
			{"to another node", remote, own, tunnelOf(away.IP(family)), home},
			{"to its unlisted address", remote, own, tunnelOf(unlisted[family]), home},
			{"to its gateway address", remote, own, tunnelOf(away.Subnet(family).Masked().Addr().Next()), away},
			{"through a Service", remote, own, service, home},
			{"with a forged address", remote, forged, tunnelOf(away.IP(family)), home},
			{"to its own node", neighbour, own, tunnelOf(home.IP(family)), home},
			{"to its own node as a peer", neighbour, away.IP(family), tunnelOf(home.IP(family)), home},
		} {
			t.Log(family, try.name)
			intrude(t, sender.Host, try.target, try.from, try.to).wantDropped(try.target, try.dropper, podDrops)
		}
		sender.Sh("ip link del vx%s; ip addr del %s dev lo", family, subnet.Host(away.IP(family)))
	}

	// The port itself is free, among pods and outside.
	remote.Serve(vxlanPort)
	c.Outside.Serve(vxlanPort)
	wantSource(t, neighbour.Host, tunnelOf(remote.IP(lab.IPv4)), neighbour.IP(lab.IPv4))
	wantSource(t, neighbour.Host, tunnelOf(c.Outside.IP(lab.IPv4)), home.IP(lab.IPv4))
}

func TestPodsCannotSendIntoTheUDPBackend(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: "udp"})
	nodes := c.AddNodes(2)
	sender := nodes[0].AddPod()
	lab.Reach(t, sender, nodes[1].AddPod())
	for i, node := range nodes {
		if _, err := dial(t, sender.Host, netip.AddrPortFrom(node.IP(lab.IPv4), 8285)).Write([]byte("x")); err != nil {
			t.Fatal(err)
		}
		lab.Eventually(t, func() error {
			if drops := readDrops(nodes[0]); podDrops(drops) != uint64(i+1) {
				return fmt.Errorf("to %s: counted %+v", node, drops)
			}
			return nil
		})
	}
}

func TestNodePortsLeadNobodyIntoTheTunnel(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	nodes := c.AddNodes(3)
	proxy, sender := nodes[0], nodes[2].AddPod()
	proxy.Sh("iptables-nft -t nat -A POSTROUTING -m conntrack --ctstate DNAT -j MASQUERADE")
	// One leads to the node's own end of the tunnel, and one to a peer's.
	for i, node := range nodes[:2] {
		pod, nodePort := node.AddPod(), netip.AddrPortFrom(proxy.IP(lab.IPv4), uint16(30000+i))
		lab.Reach(t, sender, pod)
		proxy.Sh("iptables-nft -t nat -A PREROUTING -p udp --dport %d -j DNAT --to %s", nodePort.Port(), tunnelOf(node.IP(lab.IPv4)))
		intrude(t, c.Outside, pod, c.Outside.IP(lab.IPv4), nodePort).wantDropped(pod, proxy, strangerDrops)
		intrude(t, sender.Host, pod, sender.IP(lab.IPv4), nodePort).wantDropped(pod, proxy, podDrops)
		sender.Sh("ip link del vxIPv4")
	}
}

func TestOuterPacketIsNeverTranslated(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2)
	pod, remote := nodes[0].AddPod(), nodes[1].AddPod()
	// The inner packet gets kube-proxy's mark too late to be masqueraded itself,
	// and the host lets out only what has a state.
	nodes[0].Sh(`nft 'add table inet marks; add chain inet marks out { type filter hook postrouting priority 200; }; add rule inet marks out oifname "flannel*" meta mark set 0x4000'`)
	for _, flavor := range flavors {
		both(nodes[0], flavor, "-t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE --random-fully")
		both(nodes[0], flavor, "-A OUTPUT -p udp -m conntrack ! --ctstate NEW,ESTABLISHED -j DROP")
	}
	lab.Reach(t, pod, remote)
	for _, family := range []string{"ipv4", "ipv6"} {
		list := fmt.Sprintf("conntrack -L -f %s -p udp --dport %d", family, vxlanPort)
		if all, translated := nodes[0].Sh("%s", list), nodes[0].Sh("%s --src-nat", list); !strings.Contains(all, "dport=") || strings.Contains(translated, "dport=") {
			t.Errorf("the tunnel's flows:\n%s\ntranslated:\n%s", all, translated)
		}
	}
}
