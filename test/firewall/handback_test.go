package firewall_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/internal/lab"
)

func handBack(t *testing.T, node *lab.Node) string {
	t.Helper()
	out, err := node.Twill("uninstall", "--to-flannel")
	if err != nil {
		t.Fatal(err, out)
	}
	if rules := node.Sh(everyRule); strings.Contains(strings.ToLower(rules), "twill") {
		t.Errorf("twill's rules are left:\n%s", rules)
	}
	return out
}

func TestANodeGoesBackToAnOldFlannel(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(2)
	node, pod, remote := nodes[0], nodes[0].AddPod(), nodes[1].AddPod()
	both(node, "legacy", "-P FORWARD DROP")
	wantEgress(t, c, pod)
	lab.Mesh(t, pod, remote)
	node.Agent.Stop()

	streams := []*lab.Stream{pod.Stream(c.Outside.Echo(lab.IPv4)), remote.Stream(pod.Echo(lab.IPv4)), remote.Stream(pod.Echo(lab.IPv6))}
	flannels["v0.16.1"](c, node)
	handBack(t, node)
	wantEgress(t, c, pod)
	lab.Mesh(t, pod, remote)
	wantNoLoss(t, streams...)
}

func TestAnOperatorsRulesReturnToFlannelsChains(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	node := c.AddNode()
	node.PodCIDRs = []netip.Prefix{node.Subnet(lab.IPv4).Masked()}
	pod, vpn := node.AddPod(), exemptHost(c, node)
	node.Agent.Stop()
	node.Sh("nft delete table inet twill")
	flannels["iptables-nft"](c, node)
	node.Sh("iptables-nft -t nat -I FLANNEL-POSTRTG -d %s -m comment --comment 'to the office' -j RETURN", vpn.IP(lab.IPv4))
	node.Sh("iptables-nft -I FLANNEL-FWD -p tcp --dport 2222 -j DROP; iptables-nft -A FLANNEL-FWD -j DROP")
	const list = "iptables-nft -S; iptables-nft -t nat -S"
	before := node.Sh(list)
	node.Agent.Start()
	waitOutput(t, node, everyRule, "flanneld", false)
	node.Agent.Stop()

	stop := keepDialing(t, pod, map[netip.AddrPort]netip.Addr{c.Outside.Echo(lab.IPv4): node.IP(lab.IPv4)})
	flannels["iptables-nft"](c, node)
	handBack(t, node)
	stop()
	wantSource(t, pod.Host, vpn.Echo(lab.IPv4), pod.IP(lab.IPv4))
	if diff := cmp.Diff(before, node.Sh(list)); diff != "" {
		t.Errorf("(-before twill +after):\n%s", diff)
	}
}
