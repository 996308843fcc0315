package firewall_test

import (
	"net/netip"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
	"twill/internal/subsystem/tunnelfilter"
)

// IPVS translates late in the input hook, passes packets on without the forward
// hook, and leaves conntrack's status as it is.
func TestIPVSLeadsNobodyIntoTheTunnel(t *testing.T) {
	t.Parallel()
	ipvsadm := sandbox.Tool(t, "ipvsadm")
	if lab.Rerun(t, vm.Linux61) {
		return
	}
	c := lab.New(t, lab.Options{Flags: []string{"--fast-path=off"}})
	nodes := c.AddNodes(2)
	proxy, other := nodes[0], nodes[1]
	pods := []*lab.Pod{proxy.AddPod(), other.AddPod()}
	lab.Reach(t, pods[0], pods[1])
	local, remote, clusterIP := proxy.AddPod(), other.AddPod(), netip.MustParseAddr("10.96.0.10")

	// This is how kube-proxy sets up a Service.
	proxy.Sh(`modprobe ip_vs; sysctl -w net.ipv4.vs.conntrack=1
		ip link add kube-ipvs0 type dummy; ip addr add 10.96.0.10/32 dev kube-ipvs0; ip addr add 10.96.0.11/32 dev kube-ipvs0
		nft 'add table ip proxy; add chain ip proxy out { type nat hook postrouting priority 100; }
			add rule ip proxy out ip saddr != %s udp dport %d masquerade'`, c.Network(lab.IPv4), vxlanPort)
	c.Outside.Sh("ip route add 10.96.0.0/24 via %s", proxy.IP(lab.IPv4))
	for i, node := range nodes {
		service, nodePort := netip.AddrPortFrom(clusterIP, vxlanPort), netip.AddrPortFrom(proxy.IP(lab.IPv4), uint16(30000+i))
		clusterIP = clusterIP.Next()
		proxy.Sh("for s in %[2]s %[3]s; do %[1]s -A -u $s -s rr; %[1]s -a -u $s -r %[4]s -m; done", ipvsadm, service, nodePort, tunnelOf(node.IP(lab.IPv4)))
		for _, try := range []struct {
			name   string
			sender *lab.Host
			from   netip.Addr
			to     netip.AddrPort
			count  func(tunnelfilter.Drops) uint64
		}{
			{"a pod, by the ClusterIP", local.Host, local.IP(lab.IPv4), service, podDrops},
			{"a pod that forges its address", local.Host, c.Underlay.Addr(lab.IPv4, 99), service, podDrops},
			{"another node's pod, by the NodePort", remote.Host, remote.IP(lab.IPv4), nodePort, podDrops},
			{"a stranger, by the NodePort", c.Outside, c.Outside.IP(lab.IPv4), nodePort, strangerDrops},
			{"a stranger, by the ClusterIP", c.Outside, c.Outside.IP(lab.IPv4), service, strangerDrops},
		} {
			t.Log(try.name, "to", node)
			intrude(t, try.sender, pods[i], try.from, try.to).wantDropped(pods[i], proxy, try.count)
		}
	}
	lab.Reach(t, pods[1], pods[0])
}
