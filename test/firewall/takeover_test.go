package firewall_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/linux/nft"
	"twill/internal/subsystem"
	"twill/internal/subsystem/firewall"
	"twill/internal/subsystem/forward"
	"twill/internal/subsystem/masquerade"
)

const everyRule = "nft list ruleset; for p in iptables ip6tables; do $p-nft-save; $p-legacy-save; done"

func wantFlannelGone(t *testing.T, node *lab.Node) {
	t.Helper()
	for _, trace := range []string{"FLANNEL", "flanneld", "flannel masq", "flannel-ipv"} {
		waitOutput(t, node, everyRule, trace, false)
	}
}

func wantNoLoss(t *testing.T, streams ...*lab.Stream) {
	t.Helper()
	for i, stream := range streams {
		if loss := stream.Stop(); loss.Lost != 0 {
			t.Errorf("stream %d: %+v", i, loss)
		}
	}
}

func TestFlannelsRulesGoOnceOursAreInPlace(t *testing.T) {
	t.Parallel()
	for name, write := range flannels {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack})
			node := c.AddNode()
			pod := node.AddPod()
			node.Agent.Stop()
			node.Sh("nft delete table inet twill")
			if hasTakenOver(node) == nil {
				t.Error("Flannel has no rules, but counts as having taken over")
			}
			write(c, node)
			if err := hasTakenOver(node); err != nil {
				t.Errorf("with Flannel's rules in place: %v", err)
			}

			streams := []*lab.Stream{pod.Stream(c.Outside.Echo(lab.IPv4)), pod.Stream(c.Outside.Echo(lab.IPv6))}
			node.Agent.Start()
			wantFlannelGone(t, node)
			wantEgress(t, c, pod)
			wantNoLoss(t, streams...)
			for _, unmarked := range []string{"! -s ", "! -d ", "/16 -j ACCEPT", "/48 -j ACCEPT", "/16 -j RETURN"} {
				waitOutput(t, node, everyRule, unmarked, false)
			}
		})
	}
}

func TestRulesThatOnlyLookLikeFlannelsStay(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	inIptables("nft", currentRules)(c, node)
	// An operator's, and those of a flanneld for another network.
	kept := []string{
		"-A FORWARD -s 10.244.0.0/16 -j ACCEPT", "-A FORWARD -d 10.244.0.0/16 -j ACCEPT",
		`-A FLANNEL-FWD -s 10.9.0.0/16 -m comment --comment "flanneld forward" -j ACCEPT`,
		"-t nat -A POSTROUTING -s 10.244.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE",
		`-t nat -A FLANNEL-POSTRTG -s 10.9.0.0/16 ! -d 224.0.0.0/4 -m comment --comment "flanneld masq" -j MASQUERADE`,
	}
	for _, rule := range kept {
		node.Sh("iptables-nft %s", rule)
	}
	node.Sh("nft 'table ip flannel-ipv4 { chain postrtg { type nat hook postrouting priority srcnat; ip saddr 10.9.0.0/16 masquerade; }; }'")
	node.Agent.Start()
	waitOutput(t, node, "iptables-nft-save | grep flanneld", "10.244.", false)
	waitOutput(t, node, everyRule, "10.9.0.0/16 masquerade", true)
	rules := node.Sh("iptables-nft-save")
	for _, rule := range append(kept, "-j FLANNEL-FWD", "-j FLANNEL-POSTRTG") {
		if !strings.Contains(rules, strings.TrimPrefix(rule, "-t nat ")) {
			t.Errorf("%s is gone from:\n%s", rule, rules)
		}
	}
}

func TestTakeoverFromRunningFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	for _, nftables := range []bool{false, true} {
		t.Run(fmt.Sprint("EnableNFTables=", nftables), func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack, Flannel: true, NetConf: fmt.Sprintf(`{"EnableNFTables": %t}`, nftables)})
			nodes := c.AddNodes(2)
			node, pod, remote := nodes[0], nodes[0].AddPod(), nodes[1].AddPod()
			if !nftables {
				both(node, "nft", "-P FORWARD DROP")
			}
			wantEgress(t, c, pod)
			streams := []*lab.Stream{pod.Stream(c.Outside.Echo(lab.IPv4)), remote.Stream(pod.Echo(lab.IPv4)), remote.Stream(pod.Echo(lab.IPv6))}

			node.Agent.Stop()
			node.InstallAgent(lab.Twill)
			node.Agent.Start()
			wantFlannelGone(t, node)
			wantEgress(t, c, pod)
			wantNoLoss(t, streams...)
			if rules := node.Sh(everyRule); strings.Contains(rules, "TWILL-") {
				t.Errorf("Flannel's own rules were taken for exemptions:\n%s", rules)
			}
		})
	}
}

func TestRemoveLeavesOnlyOthersRules(t *testing.T) {
	t.Parallel()
	node := lab.New(t, lab.Options{Families: lab.DualStack}).AddNode(lab.NodeOptions{Stopped: true})
	for _, flavor := range flavors {
		both(node, flavor, "-A FORWARD -p tcp --dport 9 -j DROP")
	}
	both(node, "nft", "-t nat -A POSTROUTING -o wg0 -j ACCEPT")
	node.Agent.Start()
	node.Agent.Stop()

	const all = 1 + 4*2 + 2 // The table, two rules in each flavour, and a chain in each family.
	for _, step := range []struct {
		dryRun bool
		want   int
	}{{true, all}, {false, all}, {false, 0}} {
		onNode(node, func(conn *nft.Conn) error {
			var found []string
			removal := &subsystem.Removal{Nftables: conn, DryRun: step.dryRun, Removed: func(what string) { found = append(found, what) }}
			err := errors.Join(new(firewall.Table).Remove(t.Context(), removal), forward.New().Remove(t.Context(), removal),
				masquerade.New(nil).Remove(t.Context(), removal), removal.Finish())
			if len(found) != step.want {
				t.Errorf("%+v: found %q", step, found)
			}
			return err
		})
	}
	rules := node.Sh(everyRule)
	if strings.Contains(rules, "twill pod") || strings.Contains(rules, "TWILL") || strings.Contains(rules, "inet twill ") || strings.Count(rules, "--dport 9") != 4 {
		t.Errorf("what is left:\n%s", rules)
	}
}
