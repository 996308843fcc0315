package stores

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
)

const denyIngress = `{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "default", "name": "deny"}, "spec": {"podSelector": {}}}`

func routes(node *lab.Node, to string, want bool) func() error {
	return func() error {
		if table := node.Sh("ip route"); strings.Contains(table, to+" via") != want {
			return fmt.Errorf("want a route to %s to be %t:\n%s", to, want, table)
		}
		return nil
	}
}

func TestWatchesNoticeARestoreOfEtcd(t *testing.T) {
	t.Parallel()
	c := &kubeCluster{Cluster: lab.New(t), t: t}
	node := c.AddNode()
	c.API.Apply(denyIngress)
	nodes := subscribe(t, c.hub(), podCIDRs)
	restore := c.SnapshotEtcd()
	// The second time, the server's versions pass the old ones before anyone looks.
	for _, writes := range []struct{ before, after int }{{60, 0}, {1, 120}} {
		churn := func(count int) {
			for i := range count {
				c.annotate(node.Name, "count", fmt.Sprint(i))
			}
		}
		churn(writes.before)
		c.createPeer("lost", 2)
		lab.Eventually(t, routes(node, "10.244.2.0/24", true))
		nodes.awaitFresh(map[string]string{node.Name: "10.244.1.0/24", "lost": "10.244.2.0/24"})

		restore()
		expect(t, "stale during the restore", nodes.take().Stale != nil, true)
		c.createPeer("new", 3)
		churn(writes.after)
		c.API.Restore()
		nodes.awaitFresh(map[string]string{node.Name: "10.244.1.0/24", "new": "10.244.3.0/24"})
		lab.Eventually(t, routes(node, "10.244.3.0/24", true))
		lab.Eventually(t, routes(node, "10.244.2.0/24", false))
		lab.Reach(t, node.AddPod(), c.Outside) // With a policy, a pod that the agent has not seen has no network.
		c.remove("new")
	}
}

func TestAServerWithoutEtcdGivesNoFreshList(t *testing.T) {
	t.Parallel()
	c := &kubeCluster{Cluster: lab.New(t), t: t}
	node := c.AddNode()
	c.createPeer("known", 2)
	node.Agent.Stop()
	// The route of a peer that the server's cache never saw must stay.
	node.Sh("ip route flush 10.244.2.0/24; ip route add 10.244.3.0/24 via 10.244.3.0 dev flannel.1 onlink proto 116")
	c.Etcd.Kill()

	nodes := subscribe(t, c.hub(), podCIDRs)
	node.Agent.Launch()
	lab.Eventually(t, routes(node, "10.244.2.0/24", true))
	must(t, routes(node, "10.244.3.0/24", true)())
	node.Agent.WaitLog("that the server can reach etcd")
	expect(t, "ready without etcd", node.Agent.Ready() == nil, false)
	expect(t, "listed without etcd", nodes.take().Listed, false)

	c.Etcd.Start()
	nodes.awaitFresh(map[string]string{node.Name: "10.244.1.0/24", "known": "10.244.2.0/24"})
	lab.Eventually(t, routes(node, "10.244.3.0/24", false))
}

func TestAWatchThatHearsNothingTurnsStale(t *testing.T) {
	t.Parallel()
	c := &kubeCluster{Cluster: lab.New(t), t: t}
	node := c.AddNode()
	c.Outside.Sh("nft add table inet silence; nft add chain inet silence in '{ type filter hook input priority 0; policy drop; }'")
	// The kernel's keep-alive gives this error, and HTTP/2's much later check another.
	node.Agent.WaitLog("connection timed out")
	c.createPeer("new", 3)
	c.Outside.Sh("nft delete table inet silence")
	lab.Eventually(t, routes(node, "10.244.3.0/24", true))
}
