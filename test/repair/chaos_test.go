package repair_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy/ruleset"
)

var (
	seed   = flag.Uint64("chaos.seed", 1, "seed of the chaos test")
	rounds = flag.Int("chaos.rounds", 2, "rounds of the chaos test; from 100 on, it also checks that the agent doesn't grow")
)

const (
	stepsARound = 25
	soakRounds  = 100
)

// chaos does random harm to a cluster.
type chaos struct {
	*lab.Cluster
	t      *testing.T
	random *rand.Rand
	// nodes[0] is never killed, so that its growth can be measured.
	nodes  []*lab.Node
	ghosts map[int]bool
	cut    bool
	// changed holds the nodes whose configuration has another backend.
	changed map[*lab.Node]bool
}

func pick[T damage | *lab.Node | string | lab.Family | func(*lab.Node) string](c *chaos, from []T) T {
	return from[c.random.IntN(len(from))]
}

func (c *chaos) step() {
	harms := []func(*lab.Node) string{
		c.damageKernel, c.damageKernel, c.damageKernel, c.damageKernel, c.damageFirewall, c.reloadFirewall,
		c.toggleAgent, c.toggleAPI, c.toggleGhost, c.stripLease, c.recreateNode, c.moveNode, c.changeBackend, c.changeBackend,
	}
	n := pick(c, c.nodes)
	c.t.Logf("%s: %s", n.Name, pick(c, harms)(n))
	time.Sleep(time.Duration(c.random.IntN(30)) * time.Millisecond) // So that harm meets repairs at every stage.
}

func (c *chaos) damageKernel(n *lab.Node) string {
	peer := pick(c, slices.DeleteFunc(slices.Clone(c.nodes), func(other *lab.Node) bool { return other == n }))
	script := pick(c, damages).script(c.Cluster, n, peer, pick(c, lab.DualStack))
	_, _ = n.Exec("sh", "-c", script) // What it aims at may be gone already.
	return script
}

func (c *chaos) damageFirewall(n *lab.Node) string {
	const script = `nft list tables | grep twill | while read table; do nft delete $table; done; iptables -F FORWARD; ip6tables -F FORWARD`
	_, _ = n.Exec("sh", "-c", script)
	return script
}

// reloadFirewall does what a host's firewall unit does.
func (c *chaos) reloadFirewall(n *lab.Node) string {
	n.Sh("nft flush ruleset; iptables -F INPUT; %s", makeOthersRules)
	return "flush the ruleset"
}

func (c *chaos) toggleAgent(n *lab.Node) string {
	switch {
	case n == c.nodes[0]:
		return "spared"
	case n.Agent.Running():
		n.Agent.Kill()
		return "kill the agent"
	default:
		n.Agent.Launch()
		return "start the agent"
	}
}

func (c *chaos) toggleAPI(*lab.Node) string {
	if c.cut = !c.cut; c.cut {
		c.API.Cut()
		return "cut the API"
	}
	c.API.Restore()
	return "restore the API"
}

func (c *chaos) toggleGhost(*lab.Node) string {
	number := 200 + c.random.IntN(8)
	node := ghost(c.Cluster, number)
	if c.ghosts[number] = !c.ghosts[number]; c.ghosts[number] {
		create(c.t, c.Cluster, node)
		return "add " + node.Name
	}
	remove(c.t, c.Cluster, node.Name)
	return "delete " + node.Name
}

func (c *chaos) stripLease(n *lab.Node) string {
	n.Patch(`{"metadata": {"annotations": null}}`)
	return "strip the annotations"
}

func (c *chaos) recreateNode(n *lab.Node) string {
	n.Unregister()
	n.Register()
	return "re-create the Node"
}

func (c *chaos) moveNode(n *lab.Node) string {
	// Each node has addresses of its own, so no neighbour cache goes stale.
	host := 50 + 20*slices.Index(c.nodes, n) + c.random.IntN(20)
	family := pick(c, lab.DualStack)
	renumber(c.Cluster, n, family, host)
	return fmt.Sprint("move to ", n.IP(family))
}

// changeBackend starts a change that the steady node keeps from ending, perhaps on top of another.
func (c *chaos) changeBackend(n *lab.Node) string {
	if n == c.nodes[0] {
		return "spared"
	}
	backend := pick(c, []string{`"host-gw"`, `"host-gw"`, `"udp"`, `"vxlan", "VNI": 2`, `"vxlan", "Port": 4789`, `"vxlan", "DirectRouting": true`})
	c.restartWith(n, strings.Replace(c.NetConf(), `"vxlan"`, backend, 1))
	c.changed[n] = true
	return "change the backend to " + backend
}

func (c *chaos) restartWith(n *lab.Node, netConf string) {
	if n.WriteFile(lab.NetConfPath, netConf); n.Agent.Running() {
		n.Agent.Kill()
	}
	n.Agent.Launch()
}

// calm ends every outage, and turns back every change of backend.
func (c *chaos) calm() {
	if c.cut {
		c.toggleAPI(nil)
	}
	for _, n := range c.nodes {
		if c.changed[n] || !n.Agent.Running() {
			c.restartWith(n, c.NetConf())
		}
	}
	clear(c.changed)
}

// othersState is what other programs have put on a node, some of it inside the pod network.
const (
	makeOthersState = `ip route add blackhole 10.244.240.0/24; ip route add blackhole fd00:244:0:f0::/64 proto bird
ip route add unreachable 10.244.0.0/16 metric 2000000000; ip route add blackhole 10.244.2.0/24 table 9; ip rule add from 198.18.0.1 table 9
` + makeOthersRules
	makeOthersRules = `nft add table inet other; nft add chain inet other c; nft add rule inet other c tcp dport 1 drop
iptables -P FORWARD DROP; ip6tables -P FORWARD DROP; iptables -A INPUT -p tcp --dport 1 -j DROP`
	showOthersState = `ip route show 10.244.240.0/24; ip -6 route show proto bird; ip route show metric 2000000000; ip route show table 9; ip rule
nft list table inet other; iptables -S INPUT; iptables -S FORWARD | head -1`
)

func TestChaos(t *testing.T) {
	t.Parallel()
	t.Logf("seed %d", *seed)
	c := &chaos{Cluster: lab.New(t, lab.Options{Families: lab.DualStack}), t: t, random: rand.New(rand.NewPCG(*seed, 0)), ghosts: map[int]bool{}, changed: map[*lab.Node]bool{}}
	c.API.DefineClusterPolicies()
	c.nodes = c.AddNodes(4)
	var pods []*lab.Pod
	others := map[*lab.Node]string{}
	for _, n := range c.nodes {
		n.Sh("%s", makeOthersState)
		others[n], pods = n.Sh("%s", showOthersState), append(pods, n.AddPod())
	}
	asGuarded := lab.PodOptions{Labels: map[string]string{"guarded": "yes"}}
	guarded, jailed := c.nodes[1].AddPod(asGuarded), c.nodes[2].AddPod(lab.PodOptions{Labels: map[string]string{"jailed": "yes"}})
	alwaysGuarded := c.nodes[0].AddPod(asGuarded)
	c.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "jail", "namespace": "default"},
		"spec": {"podSelector": {"matchLabels": {"jailed": "yes"}}, "policyTypes": ["Egress"]}}`)
	c.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "guard", "namespace": "default"},
		"spec": {"podSelector": {"matchLabels": {"guarded": "yes"}}}}`)
	tenant := c.nodes[3].AddPod(lab.PodOptions{Labels: map[string]string{"tenant": "yes"}})
	c.API.Apply(`{apiVersion: policy.networking.k8s.io/v1beta1, kind: ClusterNetworkPolicy, metadata: {name: apart}, spec: {tier: Admin, priority: 1,
		subject: {pods: {podSelector: {matchLabels: {tenant: "yes"}}}},
		ingress: [{action: Deny, from: [{namespaces: {}}]}], egress: [{action: Deny, to: [{namespaces: {}}]}]}}`)
	for _, n := range c.nodes {
		lab.Eventually(t, func() error {
			if text, _ := n.Twill("policy", "status", "--json"); !strings.Contains(text, `"guarded": true`) {
				return fmt.Errorf("policy on %s is not in force: %s", n.Name, text)
			}
			return nil
		})
	}
	const pause = 10 * time.Millisecond
	denied := map[string]*lab.Flood{
		"in, on the bridge":        pods[1].Flood(guarded.Host, lab.IPv4, pause),
		"in, across nodes":         pods[0].Flood(guarded.Host, lab.IPv6, pause),
		"in, under a steady agent": pods[3].Flood(alwaysGuarded.Host, lab.IPv4, pause),
		"out, on the bridge":       jailed.Flood(pods[2].Host, lab.IPv6, pause),
		"out, across nodes":        jailed.Flood(pods[3].Host, lab.IPv4, pause),
		"in, by a cluster policy":  pods[2].Flood(tenant.Host, lab.IPv4, pause),
		"out, by a cluster policy": tenant.Flood(pods[3].Host, lab.IPv6, pause),
	}
	busy := pods[0].Stream(pods[1].Echo(lab.IPv4)) // It lives long enough for the fast path.
	defer busy.Stop()

	var sizes []size
	for round := range *rounds {
		for range stepsARound {
			c.step()
		}
		c.calm()
		for i, n := range c.nodes {
			lab.Eventually(t, func() error { return published(n) })
			converged(t, c.Cluster, n)
			lab.Reach(t, pods[i], c.Outside)
			if now := n.Sh("%s", showOthersState); now != others[n] {
				t.Fatalf("round %d: others' state on %s was\n%s\nand is\n%s", round, n.Name, others[n], now)
			}
		}
		lab.Mesh(t, pods...)
		busy.WaitFlowing()
		lab.Reach(t, guarded, pods[0])
		lab.Reach(t, tenant, c.Outside)
		waitDenied(t, pods[0], guarded)
		for name, flood := range denied {
			if sent, leaked := flood.Sent.Swap(0), flood.Received.Load(); leaked > 0 || sent == 0 {
				t.Fatalf("round %d: %s: %d of %d denied datagrams arrived", round, name, leaked, sent)
			}
		}
		if *rounds >= soakRounds {
			sizes = append(sizes, measure(t, c.nodes[0]))
		}
	}
	if len(sizes) > 0 {
		for _, growth := range growths(sizes) {
			t.Error("the agent's", growth)
		}
	}
}

func published(n *lab.Node) error {
	if offers := n.Annotation("backend-offers"); offers != "" {
		return fmt.Errorf("a change of backend has not ended on %s: %s", n.Name, offers)
	}
	for _, family := range lab.DualStack {
		if got := n.Object().Annotations[publicKeys[family]]; got != n.IP(family).String() {
			return fmt.Errorf("%s is at %s, but publishes %q", n.Name, n.IP(family), got)
		}
	}
	return nil
}

// waitDenied waits for a dial that fails, and that the kernel counts as dropped by policy.
func waitDenied(t *testing.T, from, to *lab.Pod) {
	t.Helper()
	dropped := func() (drops ruleset.Drops) {
		to.Node.Must(func() error {
			conn, err := nft.Open()
			if err != nil {
				return err
			}
			defer conn.Close()
			drops, err = ruleset.ReadTotal(conn)
			return err
		})
		return drops
	}
	lab.Eventually(t, func() error {
		before := dropped()
		if _, err := from.DialWithin(200*time.Millisecond, "tcp", to.Echo(lab.IPv4)); err == nil || dropped().Ingress <= before.Ingress {
			return fmt.Errorf("policy does not drop what %s sends to %s", from, to)
		}
		return nil
	})
}
