package operate_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/probe"
	"twill/internal/status"
	"twill/internal/subsystem/peerprobe"
)

func statusOf(n *lab.Node) (s status.Status, err error) {
	output, err := n.Twill("status", "--json")
	if err != nil {
		return s, err
	}
	return s, json.Unmarshal([]byte(output), &s)
}

// probesFind waits until a node has probed, and finds exactly these peers
// unreachable, each given as "name family reason".
func probesFind(t *testing.T, n *lab.Node, want ...string) (s status.Status) {
	t.Helper()
	lab.Eventually(t, func() (err error) {
		if s, err = statusOf(n); err != nil {
			return err
		}
		probes := peerprobe.Section.Of(s)
		var got []string
		for _, peer := range probes.Unreachable {
			got = append(got, fmt.Sprint(peer.Name, " ", peer.Family, " ", peer.Reason))
		}
		if probes.Probed == 0 || !slices.Equal(got, want) {
			time.Sleep(time.Second) // Rounds are seconds apart.
			return fmt.Errorf("%s finds %q among %d peers, want %q", n, got, probes.Probed, want)
		}
		return nil
	})
	return s
}

// The clusters wait for their rounds together, which is most of the test's time.
func TestProbesNoticeEachKindOfOutageWithin30SecondsAndNothingElse(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"vxlan", "host-gw", "alloc"} {
		defer startMixedCluster(t, backend)()
	}
	c := lab.New(t, lab.Options{Families: lab.DualStack})
	nodes := c.AddNodes(4) // As many as one node probes in every round.
	windows := c.AddNode()
	windows.Patch(`{"metadata": {"labels": {"kubernetes.io/os": "windows"}}}`)
	windows.Agent.Stop()
	windows.Sh("nft 'table inet windows { chain c { type filter hook input priority 0; policy drop; }; }'")
	lift := dropOnSwitch(c, fmt.Sprintf("ip daddr %s udp dport 8472 drop; ip6 daddr %s ip6 length > 1300", nodes[1].IP(lab.IPv4), nodes[2].IP(lab.IPv6)))
	nodes[3].Run("ip", "link", "set", "eth0", "down")
	start := time.Now()

	s := probesFind(t, nodes[0],
		"node2 IPv4 "+string(probe.Blocked), "node3 IPv6 "+string(probe.BlackHole), "node4 IPv4 "+string(probe.Dead), "node4 IPv6 "+string(probe.Dead))
	for _, problem := range s.Problems { // The agent says when, so a slow test doesn't count.
		if took := problem.Since.Sub(start); took > 30*time.Second {
			t.Errorf("%s was noticed after %s", problem.Subject, took)
		}
	}
	if s.Unready != "" {
		t.Errorf("an unreachable peer made the node unready: %s", s.Unready)
	}
	prints(t, nodes[0], "status", "4 unreachable: node2, node3, node4", "UDP port 8472 is blocked", "MTU black hole on the way to node3", "no answer from node4")
	metrics, _ := nodes[0].Get(lab.HealthURL + "/metrics")
	if err := containsAll(metrics, []string{`twill_peers_unreachable{reason="dead"} 2`, `twill_peers_unreachable{reason="mtu"} 1`, "twill_node_problems 0", "twill_windows_peers 2"}); err != nil {
		t.Error(err)
	}

	lift()
	nodes[3].Unregister()
	if s := probesFind(t, nodes[0]); len(s.Problems) > 0 {
		t.Errorf("problems outlast the outage: %v", s.Problems)
	}
	healthy(t, nodes[0])
}

// startMixedCluster starts a cluster with a dead node, and a healthy one that is as Flannel leaves
// it: nothing there answers but the kernel, and without pods it has no gateway. It returns the check.
func startMixedCluster(t *testing.T, backend string) (findsOnlyTheDead func()) {
	c := lab.New(t, lab.Options{Etcd: true, Backend: backend, Families: lab.DualStack})
	nodes := c.AddNodes(3)
	nodes[1].Agent.Stop()
	if backend == "alloc" { // Its routes are the network's business.
		for _, n := range nodes {
			for _, family := range lab.DualStack {
				c.Outside.Sh("ip route add %s via %s", n.Subnet(family), n.IP(family))
			}
		}
	} else {
		nodes[1].Sh("ip route flush type unreachable; ip -6 route flush type unreachable")
	}
	if lab.HasFlannel() && backend != "alloc" {
		nodes[1].InstallAgent(lab.Flannel)
		nodes[1].Agent.Launch()
	}
	dead, err := statusOf(nodes[2])
	if err != nil {
		t.Fatal(err)
	}
	nodes[2].Run("ip", "link", "set", "eth0", "down")
	// When the dead node is reported, the other has had as many rounds.
	return func() { probesFind(t, nodes[0], dead.Node+" IPv4 dead", dead.Node+" IPv6 dead") }
}

func TestProbesCanBeTurnedOff(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Etcd: true, Flags: []string{"--peer-probes=off"}}).AddNode()
	prints(t, n, "status", "peer probes off")
	if metrics, err := n.Get(lab.HealthURL + "/metrics"); err != nil || strings.Contains(metrics, "twill_peers_unreachable") {
		t.Errorf("a node that doesn't probe must not claim that all peers answer: %v", err)
	}
}
