package backends

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
)

// A pair is two nodes with a pod each.
type pair struct {
	*testing.T
	row
	cluster   *lab.Cluster
	near, far *lab.Pod
}

// newPair makes the far node as it is told, and the near one plain.
func newPair(t *testing.T, r row, options lab.Options, far lab.NodeOptions) *pair {
	t.Helper()
	p := &pair{T: t, row: r, cluster: lab.New(t, options)}
	if r.routed {
		far.Segment = p.cluster.AddSegment()
	}
	p.near = p.cluster.AddNode().AddPod(lab.PodOptions{Labels: map[string]string{"side": "near"}})
	p.far = p.cluster.AddNode(far).AddPod(lab.PodOptions{Labels: map[string]string{"side": "far"}})
	if r.backend == "alloc" {
		for _, node := range []*lab.Node{p.near.Node, p.far.Node} {
			for _, family := range options.Families {
				p.cluster.Outside.Sh("ip route add %s via %s", node.Subnet(family), node.IP(family))
			}
		}
	}
	return p
}

// behaves takes one cluster through all that every backend must do.
func behaves(t *testing.T, r row, options lab.Options) {
	p := newPair(t, r, options, lab.NodeOptions{})
	p.carriesTraffic()
	p.holdsAPolicy()
	p.restartsWithoutLoss()
	p.repairsDamage()
	p.forgetsAPeerThatLeaves()
}

func (p *pair) carriesTraffic() {
	p.Log("traffic in each family, from the pod's own address, at full size")
	lab.Mesh(p, p.near, p.far)
	lab.Reach(p, p.near.Node, p.far)
	if got := p.near.Node.SubnetEnv()["FLANNEL_MTU"]; got != strconv.Itoa(p.mtu) {
		p.Errorf("the pods' MTU is %s, want %d", got, p.mtu)
	}
	before := p.fragmentsMade()
	for _, family := range p.cluster.Options.Families {
		lab.Eventually(p, func() error { return p.near.Ping(p.far.IP(family), lab.PingOptions{Size: p.mtu, DontFragment: true}) })
		if err := p.near.Transfer(p.far.Echo(family), 256<<10); err != nil {
			p.Error(err)
		}
	}
	if after := p.fragmentsMade(); after != before {
		p.Errorf("full-size packets were fragmented on the underlay:\n%s", after)
	}
}

func (p *pair) fragmentsMade() string {
	return p.near.Node.Run("nstat", "--ignore", "--noupdate", "--zeros", "IpFragCreates", "Ip6FragCreates")
}

func (p *pair) restartsWithoutLoss() {
	p.Log("restart")
	var streams []*lab.Stream
	for _, family := range p.cluster.Options.Families {
		if !p.agentForwards {
			streams = append(streams, p.far.Stream(p.near.Echo(family)))
		}
	}
	p.near.Node.Agent.Restart()
	for _, stream := range streams {
		stream.WaitFlowing()
		if loss := stream.Stop(); loss.Lost > 0 {
			p.Errorf("the restart lost packets: %+v", loss)
		}
	}
	lab.Mesh(p, p.near, p.far)
	if log := p.near.Node.Agent.FullLog(); strings.Contains(log, "repaired") {
		p.Errorf("the agent found fault with its own work:\n%s", log)
	}
}

func (p *pair) repairsDamage() {
	if p.othersRoute {
		return
	}
	damage := []string{"ip route flush proto 116; ip -6 route flush proto 116"}
	if p.device != "" {
		damage = append(damage, "ip link set "+p.device+" down", "ip link del "+p.device)
	}
	for _, script := range damage {
		p.heals(script, func() { p.near.Node.Sh("%s", script) })
	}
}

// heals damages the near node, and waits for its agent to say so and for traffic to pass.
func (p *pair) heals(what string, damage func()) {
	p.Log("repair after:", what)
	repairs := func() int { return strings.Count(p.near.Node.Agent.Log(), "repaired") }
	before := repairs()
	damage()
	lab.Eventually(p, func() error {
		if repairs() == before {
			return errors.New("the agent has logged no repair")
		}
		return nil
	})
	lab.Mesh(p, p.near, p.far)
}

func (p *pair) forgetsAPeerThatLeaves() {
	p.Log("a peer leaves")
	// These two keep nothing about a peer in the kernel.
	if p.backend == "alloc" || p.agentForwards {
		return
	}
	var traces []string
	for _, family := range p.cluster.Options.Families {
		traces = append(traces, p.far.Node.Subnet(family).Addr().String())
	}
	count := func() (found int) {
		state := p.near.Node.Sh("ip route; ip -6 route; ip neigh show nud permanent") + wireGuardSubnets(p.near.Node)
		for _, trace := range traces {
			if strings.Contains(state, trace) {
				found++
			}
		}
		return found
	}
	if count() != len(traces) {
		p.Fatalf("%s holds nothing about one of %s", p.near.Node, traces)
	}
	p.far.Node.Remove()
	if p.cluster.Options.Etcd {
		key := etcdKey(p.far.Node, p.cluster.Options.Families[0])
		if _, err := p.cluster.Etcd.Client.Delete(context.Background(), key, clientv3.WithPrefix()); err != nil {
			p.Fatal(err)
		}
	}
	lab.Eventually(p, func() error {
		if count() > 0 {
			return fmt.Errorf("%s still knows one of %s", p.near.Node, traces)
		}
		return nil
	})
}

// etcdKey returns how the key of a node's lease starts.
func etcdKey(node *lab.Node, first lab.Family) string {
	return lab.EtcdPrefix + "/subnets/" + node.Subnet(first).Addr().String() + "-"
}
