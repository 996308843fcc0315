package firewall_test

import (
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/subnet"
)

// bridgeNIC moves a node's addresses to a bridge with its NIC, as a host of virtual machines has.
func bridgeNIC(c *lab.Cluster, node *lab.Node) {
	node.Sh("ip link add br0 type bridge mcast_snooping 0; sysctl -w net.ipv6.conf.br0.accept_dad=0; ip addr flush dev eth0; ip link set eth0 master br0; ip link set br0 up")
	for _, family := range c.Options.Families {
		node.Sh("ip addr add %s/%d dev br0; ip route replace default via %s dev br0", node.IP(family), c.Underlay.Prefix(family).Bits(), c.Underlay.Gateway(family))
	}
	c.Outside.Sh("ip neigh flush all")
}

// translate leads a port of an address to a pod, as kube-proxy would.
func translate(node *lab.Node, from, to netip.AddrPort) {
	ip := [...]string{"ip", "ip6"}[subnet.FamilyOf(from.Addr())]
	node.Sh(`nft 'add table %[1]s proxy; add chain %[1]s proxy in { type nat hook prerouting priority -100; }
		add rule %[1]s proxy in %[1]s daddr %s meta l4proto { tcp, udp } th dport %d dnat to %s'`, ip, from.Addr(), from.Port(), to)
}

func TestOnlyThePodsBridgeIsFiltered(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	bridgeNIC(c, node)
	guest := lab.NewHost(t, "guest", sandbox.NewNet(t), c.Underlay.Reserve()[0])
	node.Sh("ip link add guest up master br0 type veth peer name eth0 netns %s", filepath.Base(guest.Path()))
	guest.Sh("ip addr add %s/24 dev eth0; ip link set eth0 up", guest.IPs[0])
	node.Sh("sysctl -w net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0")
	both(node, "nft", "-P FORWARD DROP")
	node.Agent.Start()

	client, server := node.AddPod(), node.AddPod()
	// The answer is bridged, and gets the Service's address back only if cni0 is filtered.
	wantService := func() {
		t.Helper()
		for _, family := range lab.DualStack {
			wantSource(t, client.Host, netip.AddrPortFrom(c.Outside.IP(family), 80), client.IP(family))
		}
	}
	for _, family := range lab.DualStack {
		translate(node, netip.AddrPortFrom(c.Outside.IP(family), 80), server.Echo(family))
	}
	wantService()
	node.Sh("ip link set cni0 type bridge nf_call_iptables 0 nf_call_ip6tables 0")
	wantService()
	node.Agent.WaitLog("nf_call_iptables turned off")

	lab.Reach(t, guest, c.Outside)
	if switches := node.Sh("cat /proc/sys/net/bridge/bridge-nf-call-ip*tables"); strings.Contains(switches, "1") {
		t.Errorf("the switches for all bridges are:\n%s", switches)
	}
	if output, err := node.Twill("doctor"); err != nil {
		t.Errorf("%v:\n%s", err, output)
	}
}

func TestANodeSaysWhyItsBridgeBreaksNodePorts(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Backend: "host-gw"})
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	bridgeNIC(c, node)
	node.Agent.Start()
	remote := c.AddNode().AddPod()
	lab.Reach(t, node.AddPod(), remote)
	nodePort := netip.AddrPortFrom(node.IP(lab.IPv4), 30000)
	translate(node, nodePort, remote.Echo(lab.IPv4))

	const cure = "sysctl -w net.bridge.bridge-nf-call-iptables=0"
	node.Agent.WaitLog(cure)
	if _, err := c.Outside.Dial("tcp", nodePort); err == nil {
		t.Error("the node reports a fault that it does not have")
	}
	node.Sh(cure)
	wantSource(t, c.Outside, nodePort, node.IP(lab.IPv4))
	node.Agent.WaitLog(`resolved subject="underlay bridge"`)
}
