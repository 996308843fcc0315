package firewall_test

import (
	"context"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"testing"
	"time"

	"twill/internal/lab"
)

// exemptHost adds a host with a route back to the pods, for rules to exempt.
func exemptHost(c *lab.Cluster, node *lab.Node) *lab.Host {
	host := c.Underlay.AddHost("vpn")
	for _, family := range c.Options.Families {
		routePods(host, node, c.Network(family))
	}
	return host
}

func TestRulesInIptablesExemptFromMasquerading(t *testing.T) {
	t.Parallel()
	for _, flavor := range flavors {
		t.Run(flavor, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack, NetConf: `{"NoMasquerade": ["192.168.50.200"]}`})
			nodes := c.AddNodes(2)
			node, pod, remote, vpn := nodes[0], nodes[0].AddPod(), nodes[1].AddPod(), exemptHost(c, nodes[0])
			listed := netip.MustParseAddr("192.168.50.200")
			vpn.Sh("ip addr add %s dev eth0", listed)
			want := func(seen *lab.Host) {
				t.Helper()
				for _, family := range lab.DualStack {
					wantSource(t, pod.Host, vpn.Echo(family), seen.IP(family))
					wantSource(t, vpn, pod.Echo(family), vpn.IP(family))
					wantSource(t, vpn, remote.Echo(family), node.Subnet(family).Masked().Addr())
				}
				wantSource(t, pod.Host, netip.AddrPortFrom(listed, lab.EchoPort), pod.IP(lab.IPv4))
				wantEgress(t, c, pod)
				lab.Mesh(t, pod, remote)
			}
			node.Sh("iptables-%s -w -t nat -I POSTROUTING -d %s -j ACCEPT", flavor, vpn.IP(lab.IPv4))
			node.Sh("t='ip6tables-%s -w -t nat'; $t -N vpn; $t -I POSTROUTING -j vpn; $t -A vpn -d %s -j ACCEPT", flavor, vpn.IP(lab.IPv6))
			want(pod.Host)

			// A reload of the firewall keeps the exemptions, and loses twill's chain.
			node.Sh("for t in iptables ip6tables; do $t-%[1]s-save -t nat | grep -v TWILL | $t-%[1]s-restore -w; done", flavor)
			want(pod.Host)
			node.Agent.WaitLog("object=TWILL-POSTRTG")

			stop := keepDialing(t, pod, map[netip.AddrPort]netip.Addr{vpn.Echo(lab.IPv4): pod.IP(lab.IPv4), c.Outside.Echo(lab.IPv4): node.IP(lab.IPv4)})
			node.Agent.Restart()
			stop()

			stop = keepDialing(t, pod, map[netip.AddrPort]netip.Addr{c.Outside.Echo(lab.IPv4): node.IP(lab.IPv4)})
			both(node, flavor, "-t nat -D POSTROUTING 1")
			want(node.Host)
			waitOutput(t, node, everyRule, "TWILL-", false)
			stop()
		})
	}
}

// keepDialing checks the source that each server sees of new connections, until stop.
func keepDialing(t *testing.T, pod *lab.Pod, want map[netip.AddrPort]netip.Addr) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var dialing sync.WaitGroup
	dialing.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
			for server, source := range want {
				if seen, err := pod.DialWithin(lab.Patience, "udp", server); seen != source {
					t.Errorf("%s saw %s, want %s: %v", server, seen, source, err)
					return
				}
			}
		}
	})
	t.Cleanup(dialing.Wait)
	return func() { cancel(); dialing.Wait() }
}

func TestATakeoverKeepsJustFlannelsExemptions(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		flannel, rule string
		exempt        bool
	}{
		"ahead of Flannel's":   {"iptables-nft", "iptables-nft -t nat -I POSTROUTING -d VPN -j RETURN", true},
		"behind Flannel's":     {"iptables-nft", "iptables-nft -t nat -A POSTROUTING -d VPN -j ACCEPT", false},
		"ahead of an old one":  {"v0.16.1", "iptables-legacy -w -t nat -I POSTROUTING 2 -d VPN -j ACCEPT", true},
		"under EnableNFTables": {"nftables", "iptables-nft -t nat -I POSTROUTING -d VPN -j ACCEPT", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{NetConf: fmt.Sprintf(`{"EnableNFTables": %t}`, test.flannel == "nftables")})
			node := c.AddNode()
			pod, vpn := node.AddPod(), exemptHost(c, node)
			node.Agent.Stop()
			node.Sh("nft delete table inet twill")
			flannels[test.flannel](c, node)
			node.Sh("%s", strings.Replace(test.rule, "VPN", vpn.IP(lab.IPv4).String(), 1))
			source := node.IP(lab.IPv4)
			if test.exempt {
				source = pod.IP(lab.IPv4)
			}
			wantSource(t, pod.Host, vpn.Echo(lab.IPv4), source)

			stop := keepDialing(t, pod, map[netip.AddrPort]netip.Addr{vpn.Echo(lab.IPv4): source, c.Outside.Echo(lab.IPv4): node.IP(lab.IPv4)})
			node.Agent.Start()
			wantFlannelGone(t, node)
			waitOutput(t, node, everyRule, "! -d ", false)
			node.Agent.Restart()
			stop()
		})
	}
}

// A script that adds to Flannel's chains runs again after each boot.
func TestFlannelsChainsStayWhereAnOperatorUsesThem(t *testing.T) {
	t.Parallel()
	for _, flavor := range flavors {
		t.Run(flavor, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t)
			node := c.AddNode()
			pod, vpn := node.AddPod(), exemptHost(c, node)
			const closedPort = 2222
			c.Outside.Serve(closedPort)
			script := func(first, last string) {
				// The rules at the chains' ends never see a pod's packet.
				node.Sh(`t='iptables-%s -w'; $t -t nat %[2]s FLANNEL-POSTRTG -d %[4]s -j RETURN; $t -t nat %[3]s FLANNEL-POSTRTG -d %[5]s -j RETURN
					$t %[2]s FLANNEL-FWD -p tcp --dport %[6]d -j REJECT --reject-with tcp-reset; $t %[3]s FLANNEL-FWD -j DROP`,
					flavor, first, last, vpn.IP(lab.IPv4), c.Outside.IP(lab.IPv4), closedPort)
			}
			wantScriptInForce := func() {
				t.Helper()
				wantSource(t, pod.Host, vpn.Echo(lab.IPv4), pod.IP(lab.IPv4))
				wantEgress(t, c, pod)
				if _, err := pod.DialWithin(lab.Patience, "tcp", netip.AddrPortFrom(c.Outside.IP(lab.IPv4), closedPort)); err == nil {
					t.Errorf("the operator's rule no longer refuses the port:\n%s", node.Sh(everyRule))
				}
			}
			node.Agent.Stop()
			node.Sh("nft delete table inet twill")
			flannels["iptables-"+flavor](c, node)
			script("-I", "-A")

			stop := keepDialing(t, pod, map[netip.AddrPort]netip.Addr{vpn.Echo(lab.IPv4): pod.IP(lab.IPv4), c.Outside.Echo(lab.IPv4): node.IP(lab.IPv4)})
			node.Agent.Start()
			waitOutput(t, node, everyRule, "flanneld", false)
			node.Agent.Restart()
			stop()
			wantScriptInForce()
			script("-D", "-D")
			wantSource(t, pod.Host, vpn.Echo(lab.IPv4), node.IP(lab.IPv4))

			node.Agent.Stop()
			node.Sh("nft flush ruleset; for t in nat filter; do iptables-legacy -w -t $t -F; iptables-legacy -w -t $t -X; done; rm %s", lab.SubnetEnvPath)
			node.Agent.Start()
			script("-I", "-A")
			wantScriptInForce()

			node.Agent.Stop()
			if out, err := node.Twill("uninstall", "--force", "--keep-lease"); err != nil {
				t.Fatal(err, out)
			}
			wantFlannelGone(t, node)
		})
	}
}

// Without --ip-masq the plugin masquerades, and the reference one does so in iptables.
func TestRulesInIptablesExemptFromThePluginsMasquerading(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Families: lab.DualStack, Flags: []string{"--ip-masq=false"}})
	node := c.AddNode()
	vpn := exemptHost(c, node)
	node.Sh("iptables-legacy -w -t nat -I POSTROUTING -d %s -j ACCEPT", vpn.IP(lab.IPv4))
	node.Sh("ip6tables-nft -t nat -I POSTROUTING -d %s -j ACCEPT", vpn.IP(lab.IPv6))
	pod := node.AddPod()
	want := func(seen *lab.Host) {
		t.Helper()
		for _, family := range lab.DualStack {
			wantSource(t, pod.Host, vpn.Echo(family), seen.IP(family))
		}
		wantEgress(t, c, pod)
	}
	want(pod.Host)

	stop := keepDialing(t, pod, map[netip.AddrPort]netip.Addr{vpn.Echo(lab.IPv4): pod.IP(lab.IPv4), c.Outside.Echo(lab.IPv4): node.IP(lab.IPv4)})
	node.Agent.Restart()
	stop()

	stop = keepDialing(t, pod, map[netip.AddrPort]netip.Addr{c.Outside.Echo(lab.IPv4): node.IP(lab.IPv4)})
	node.Sh("iptables-legacy -w -t nat -D POSTROUTING 1; ip6tables-nft -t nat -D POSTROUTING 1")
	want(node.Host)
	waitOutput(t, node, everyRule, "TWILL-", false)
	stop()
}

// Flannel's image uses the flavour that the kubelet does, so exemptions are written there.
func TestOfTwoFlavorsTheKubeletsExempts(t *testing.T) {
	t.Parallel()
	for kubelets, other := range map[string]string{"nft": "legacy", "legacy": "nft"} {
		t.Run(kubelets, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t)
			node := c.AddNode(lab.NodeOptions{Stopped: true})
			node.Sh("iptables-%s -w -t mangle -N KUBE-IPTABLES-HINT; iptables-%s -w -t nat -A POSTROUTING -o wg0 -j ACCEPT", kubelets, other)
			node.Agent.Start()
			pod, vpn := node.AddPod(), exemptHost(c, node)
			node.Sh("iptables-%s -w -t nat -I POSTROUTING -d %s -j ACCEPT", kubelets, vpn.IP(lab.IPv4))
			wantSource(t, pod.Host, vpn.Echo(lab.IPv4), pod.IP(lab.IPv4))
			wantEgress(t, c, pod)
		})
	}
}
