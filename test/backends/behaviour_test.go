package backends

import (
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
	"twill/internal/linux/kernel"
)

// A pair is two nodes with a pod each.
type pair struct {
	*testing.T
	row
	cluster   *lab.Cluster
	near, far *lab.Pod
	// farLink is the far node's, if that is not the near one's.
	farLink *lab.Segment
}

// newPair makes the far node as it is told, and the near one plain.
func newPair(t *testing.T, r row, options lab.Options, far lab.NodeOptions) *pair {
	t.Helper()
	return newPairWith(t, r, options, func(c *lab.Cluster, link *lab.Segment) *lab.Node {
		far.Segment = link
		return c.AddNode(far)
	})
}

func newPairWith(t *testing.T, r row, options lab.Options, addFar func(*lab.Cluster, *lab.Segment) *lab.Node) *pair {
	t.Helper()
	p := &pair{T: t, row: r, cluster: lab.New(t, options)}
	if r.routed {
		p.farLink = p.cluster.AddSegment()
	}
	p.near = p.cluster.AddNode().AddPod(lab.PodOptions{Labels: map[string]string{"side": "near"}})
	p.far = addFar(p.cluster, p.farLink).AddPod(lab.PodOptions{Labels: map[string]string{"side": "far"}})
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
	p.hasRepairedNothing()
	if r.also != nil {
		r.also(p)
	}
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
		p.Errorf("full-size packets were fragmented on the underlay: the counts went from %s to %s", before, after)
	}
}

func (p *pair) check(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

// fragmentsMade returns the near node's count in each family.
func (p *pair) fragmentsMade() [2]string {
	v4, err := p.near.Node.ReadFile("/proc/thread-self/net/snmp")
	p.check(err)
	v6, err := p.near.Node.ReadFile("/proc/thread-self/net/snmp6")
	p.check(err)
	// IPv4 has a line of names over a line of values, and IPv6 a line for each.
	lines, words := strings.Split(v4, "\n"), strings.Fields(v6)
	return [2]string{
		strings.Fields(lines[1])[slices.Index(strings.Fields(lines[0]), "FragCreates")],
		words[slices.Index(words, "Ip6FragCreates")+1],
	}
}

// link returns one of a node's links. These tests use netlink, and not ip,
// because a process is slow to start in a virtual machine.
func (p *pair) link(node *lab.Node, name string) netlink.Link {
	link, err := node.Netlink().LinkByName(name)
	p.check(err)
	return link
}

// routes returns the near node's, and reads again if a change interrupts it.
func (p *pair) routes() (routes []netlink.Route) {
	lab.Eventually(p, func() (err error) {
		routes, err = p.near.Node.Netlink().RouteList(nil, netlink.FAMILY_ALL)
		return err
	})
	return routes
}

// tunnelsOnlyAcrossRouters puts each node on the other's link for a while.
func (p *pair) tunnelsOnlyAcrossRouters() {
	p.Log("DirectRouting")
	p.farLink.Plug(p.near.Node, "eth1")
	p.cluster.Underlay.Plug(p.far.Node, "eth1")
	sides := map[*lab.Node]*lab.Pod{p.near.Node: p.far, p.far.Node: p.near}
	for node, other := range sides {
		lab.Eventually(p, func() error {
			routes, err := node.Netlink().RouteGet(other.IP(lab.IPv4).AsSlice())
			if err == nil && routes[0].LinkIndex != p.link(node, "eth1").Attrs().Index {
				err = fmt.Errorf("%s reaches %s by %s", node, other, routes[0])
			}
			return err
		})
	}
	lab.Mesh(p, p.near, p.far)
	const size = 64 << 10
	before := p.link(p.near.Node, p.device).Attrs().Statistics
	p.check(p.near.Transfer(p.far.Echo(lab.IPv4), size))
	if after := p.link(p.near.Node, p.device).Attrs().Statistics; after.TxBytes-before.TxBytes >= size || after.RxBytes-before.RxBytes >= size {
		p.Errorf("traffic on one link went through %s", p.device)
	}
	for node := range sides {
		p.check(node.Netlink().LinkDel(p.link(node, "eth1")))
	}
	lab.Mesh(p, p.near, p.far)
}

func (p *pair) restartsWithoutLoss() {
	p.Log("restart")
	var streams []*lab.Stream
	for _, family := range p.cluster.Options.Families {
		if !p.agentForwards {
			streams = append(streams, p.far.StreamEvery(pace(), p.near.Echo(family)))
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
	p.hasRepairedNothing()
}

func (p *pair) hasRepairedNothing() {
	if log := p.near.Node.Agent.Log(); strings.Contains(log, "repaired") {
		p.Errorf("the agent found fault with its own work:\n%s", log)
	}
}

func (p *pair) repairsDamage() {
	if p.othersRoute {
		return
	}
	node := p.near.Node
	p.repairs("its routes are deleted", "route", "missing", func() {
		for _, route := range p.routes() {
			if route.Protocol == kernel.RouteProtocol {
				p.check(node.Netlink().RouteDel(&route))
			}
		}
	})
	if p.device != "" {
		p.repairs("its device is set down", "device", "down", func() { p.check(node.Netlink().LinkSetDown(p.link(node, p.device))) })
		// The kernel sets a link down before it deletes it, and the agent may see either.
		p.repairs("its device is deleted", "device", "(missing|down)", func() { p.check(node.Netlink().LinkDel(p.link(node, p.device))) })
	}
}

// repairs damages the near node, and waits for traffic to pass and for its agent
// to name this repair: a line about the last damage may still be on its way.
func (p *pair) repairs(what, kind, fault string, damage func()) {
	p.Log("repair after:", what)
	line := regexp.MustCompile(`msg=repaired kind=` + kind + ` .* fault="?` + fault)
	repairs := func() int { return len(line.FindAllString(p.near.Node.Agent.Log(), -1)) }
	before := repairs()
	damage()
	lab.Eventually(p, func() error {
		if repairs() == before {
			return fmt.Errorf("the agent has not logged %s", line)
		}
		return nil
	})
	lab.Mesh(p, p.near, p.far)
}

func (p *pair) forgetsAPeerThatLeaves() {
	p.Log("a peer leaves")
	if p.backend == "alloc" { // It keeps nothing about a peer.
		return
	}
	p.far.Node.Agent.Kill()
	if p.agentForwards {
		p.stopsSendingToAPeerThatLeaves()
		return
	}
	var subnets []netip.Prefix
	for _, family := range p.cluster.Options.Families {
		subnets = append(subnets, p.far.Node.Subnet(family))
	}
	if known := p.knownOf(subnets); len(known) != len(subnets) {
		p.Fatalf("of %s, %s knows only %s", subnets, p.near.Node, known)
	}
	p.deleteFarLease()
	lab.Eventually(p, func() error {
		if known := p.knownOf(subnets); len(known) > 0 {
			return fmt.Errorf("%s still knows %s", p.near.Node, known)
		}
		return nil
	})
}

func (p *pair) deleteFarLease() {
	if !p.cluster.Options.Etcd {
		p.far.Node.Unregister()
		return
	}
	_, err := p.cluster.Etcd.Client.Delete(p.Context(), etcdKey(p.far.Node, p.cluster.Options.Families[0]), clientv3.WithPrefix())
	p.check(err)
}

// knownOf returns the subnets of which the near node's kernel holds any trace.
func (p *pair) knownOf(subnets []netip.Prefix) []netip.Prefix {
	var traces []net.IP
	for _, route := range p.routes() {
		traces = append(traces, route.Dst.IP)
	}
	lab.Eventually(p, func() error {
		neighbors, err := p.near.Node.Netlink().NeighList(0, netlink.FAMILY_ALL)
		for _, neighbor := range neighbors {
			if neighbor.State&netlink.NUD_PERMANENT != 0 {
				traces = append(traces, neighbor.IP)
			}
		}
		return err
	})
	traces = append(traces, wireGuardSubnets(p.near.Node)...)
	return slices.DeleteFunc(slices.Clone(subnets), func(s netip.Prefix) bool {
		return !slices.ContainsFunc(traces, net.IP(s.Addr().AsSlice()).Equal)
	})
}

// etcdKey returns how the key of a node's lease starts.
func etcdKey(node *lab.Node, first lab.Family) string {
	noIPv4 := [...]string{lab.IPv6: "0.0.0.0-0&"}[first]
	return lab.EtcdPrefix + "/subnets/" + noIPv4 + node.Subnet(first).Addr().String() + "-"
}
