package repair_test

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"twill/internal/lab"
)

func TestNodesThatLeftWhileTheAgentWasDownGoAfterTheFirstList(t *testing.T) {
	p := newPair(t)
	gone := ghost(p.Cluster, 100)
	create(t, p.Cluster, gone)
	converged(t, p.Cluster, p.a)
	stream := p.podA.Stream(p.podB.Echo(lab.IPv6))

	p.a.Agent.Kill()
	remove(t, p.Cluster, gone.Name)
	p.API.Cut()
	p.a.Agent.Launch()
	p.a.Agent.WaitLog("msg=leased") // From its disk.
	unready(t, p.a, "")
	if routes := p.a.Run("ip", "route"); !strings.Contains(routes, gone.Spec.PodCIDR) {
		t.Errorf("a route was pruned before any list:\n%s", routes)
	}
	p.API.Restore()
	p.works(t)
	if loss := stream.Stop(); loss.Lost > 0 {
		t.Errorf("lost %+v", loss)
	}
}

func TestAnAPIOutageStopsNothingAndIsCaughtUp(t *testing.T) {
	p := newPair(t)
	create(t, p.Cluster, ghost(p.Cluster, 100))
	converged(t, p.Cluster, p.a)
	p.API.Cut()
	p.a.Agent.WaitLog("subject=store")
	remove(t, p.Cluster, "ghost100")
	create(t, p.Cluster, ghost(p.Cluster, 101))

	p.a.Sh("ip link del flannel.1")
	lab.Reach(t, p.a.AddPod(), p.podB)
	p.a.Agent.WaitReady()
	p.API.Restore()
	p.works(t)
}

func TestARebootDuringAnAPIOutageComesBackFromDisk(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{NetConf: `{"Network": null}`})
	nodes := c.AddNodes(2)
	n, remote := nodes[0], nodes[1].AddPod()
	lease := n.Annotation("backend-data")

	c.API.Cut()
	n.Agent.Kill()
	n.Sh("rm -r /run/flannel; ip link del flannel.1; ip route flush proto 116; nft flush ruleset")
	n.Agent.Launch()
	equal(t, "the subnet in subnet.env", n.PodCIDRs[lab.IPv4], func() netip.Prefix { return n.Subnet(lab.IPv4) })
	local := n.AddPod()
	lab.Reach(t, local, n.AddPod())
	lab.Reach(t, local, c.Outside)

	c.API.Restore()
	converged(t, c, nodes...)
	lab.Mesh(t, local, remote)
	if now := n.Annotation("backend-data"); now != lease {
		t.Errorf("the lease went from %s to %s", lease, now)
	}
}

func TestASavedLeaseThatMayBeAnothersIsNotTrusted(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	nodes := c.AddNodes(2, lab.NodeOptions{Env: []string{"POD_UID=before-the-reset"}})
	reset, deleted := nodes[0], nodes[1]
	reset.Agent.Env = append(reset.Agent.Env, "POD_UID=after")
	deleted.Unregister()
	equal(t, "the number of keys in subnet.env", 0, func() int { return len(deleted.SubnetEnv()) })
	c.API.Cut()
	for _, n := range nodes {
		n.Agent.Stop()
		n.Sh("rm -r /run/flannel")
		n.Agent.Launch()
	}
	for _, n := range nodes {
		// This is when a node that had only been rebooted would have come up from its disk.
		lab.Eventually(t, func() error {
			if output, _ := n.Twill("status"); !regexp.MustCompile(`store, for ([3-9]|\d\d)s`).MatchString(output) {
				return errors.New(output)
			}
			return nil
		})
		if env := n.SubnetEnv(); len(env) > 0 {
			t.Errorf("subnet.env on %s holds %v", n, env)
		}
	}
	deleted.Register()
	c.API.Restore()
	converged(t, c, nodes...)
}

func TestAPodCIDRFollowsItsNewOwnerInEitherOrder(t *testing.T) {
	t.Parallel()
	for _, deleteFirst := range []bool{true, false} {
		t.Run(fmt.Sprint("deleteFirst=", deleteFirst), func(t *testing.T) {
			t.Parallel()
			c := lab.New(t, lab.Options{Families: lab.DualStack})
			watcher, old := c.AddNode(), ghost(c, 100)
			create(t, c, old)
			converged(t, c, watcher)
			if deleteFirst {
				remove(t, c, old.Name)
			}
			heir := c.AddNode(lab.NodeOptions{PodCIDRs: []netip.Prefix{c.Subnet(lab.IPv4, 100), c.Subnet(lab.IPv6, 100)}})
			from, to := watcher.AddPod(), heir.AddPod()
			lab.Mesh(t, from, to)
			stream := from.Stream(to.Echo(lab.IPv4))
			if !deleteFirst {
				watcher.Agent.WaitLog("ghost100 and node2 both claim the subnet")
				remove(t, c, old.Name)
			}
			converged(t, c, watcher, heir)
			if loss := stream.Stop(); loss.Lost > 0 {
				t.Errorf("the late delete cost %+v", loss)
			}
		})
	}
}

func TestBrokenPeersAreSkippedByNameAndHarmNoOther(t *testing.T) {
	p := newPair(t)
	stream := p.podA.Stream(p.podB.Echo(lab.IPv4))
	number := 100
	for want, spoil := range map[string]func(*corev1.Node){
		"is not VXLAN's":               func(n *corev1.Node) { n.Annotations[dataKeys[lab.IPv4]] = "{\n\"oops" },
		"public-ip":                    func(n *corev1.Node) { n.Annotations[publicKeys[lab.IPv4]] = "; reboot" },
		"runs the backend":             func(n *corev1.Node) { n.Annotations[prefix+"backend-type"] = "host-gw" },
		"lies outside the pod network": func(n *corev1.Node) { n.Spec.PodCIDRs[0] = p.Underlay.Prefix(lab.IPv4).String() },
		"and node2 both claim the MAC": func(n *corev1.Node) { n.Annotations[dataKeys[lab.IPv4]] = p.b.Annotation("backend-data") },
		"this node, node1, both claim": func(n *corev1.Node) { n.Annotations[dataKeys[lab.IPv4]] = p.a.Annotation("backend-data") },
	} {
		number++
		node := ghost(p.Cluster, number)
		node.Name, node.Labels, node.Spec.PodCIDRs = "spoilt"+node.Name, map[string]string{garbled: ""}, node.Spec.PodCIDRs[:1]
		spoil(node)
		node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
		create(t, p.Cluster, node)
		p.a.Agent.WaitLog("peer " + node.Name)
		p.a.Agent.WaitLog(want)
	}
	create(t, p.Cluster, ghost(p.Cluster, 200))
	converged(t, p.Cluster, p.a)
	p.a.Agent.Restart() // The verdicts must not depend on the order of arrival.
	converged(t, p.Cluster, p.a)
	if loss := stream.Stop(); loss.Lost > 0 {
		t.Errorf("lost %+v", loss)
	}
}

func TestAPeersNewMACLeavesNoStaleEntry(t *testing.T) {
	p := newPair(t)
	before := p.b.Annotation("backend-v6-data")
	p.b.Agent.Stop()
	p.b.Sh("ip link del flannel-v6.1; rm /var/lib/twill/lease.json")
	p.b.Patch(`{"metadata": {"annotations": {%q: null}}}`, dataKeys[lab.IPv6])
	p.a.Agent.WaitLog("peer node2 IPv6") // So the server's cache, from which an agent lists, has the change.
	p.b.Agent.Start()
	if p.b.Annotation("backend-v6-data") == before {
		t.Fatal("the MAC did not change")
	}
	p.works(t)
}

func TestTheLeaseIsPublishedAgain(t *testing.T) {
	p := newPair(t)
	lease := p.a.Annotation("backend-data")
	for _, change := range []func(){
		func() { p.a.Patch(`{"metadata": {"annotations": null}}`) },
		func() {
			p.a.Patch(`{"metadata": {"annotations": {%q: %q}}}`, dataKeys[lab.IPv4], `{"VNI":1,"VtepMAC":"02:00:00:00:00:01"}`)
		},
		func() {
			p.a.Unregister()
			unready(t, p.a, "there is no Node named")
			p.a.Register()
		},
	} {
		change()
		equal(t, "backend-data", lease, func() string { return p.a.Annotation("backend-data") })
		p.works(t)
	}
}

func TestANewPodCIDRIsFollowed(t *testing.T) {
	p := newPair(t)
	p.a.Unregister()
	equal(t, "the number of keys in subnet.env", 0, func() int { return len(p.a.SubnetEnv()) })
	p.a.PodCIDRs = []netip.Prefix{p.Subnet(lab.IPv4, 50), p.Subnet(lab.IPv6, 50)}
	p.a.Register()
	equal(t, "the subnet in subnet.env", p.a.PodCIDRs[lab.IPv6], func() netip.Prefix { return p.a.Subnet(lab.IPv6) })
	p.podA = p.a.AddPod()
	p.works(t)
	if bridge := p.a.Run("ip", "addr", "show", "cni0"); strings.Contains(bridge, "10.244.1.1") || !strings.Contains(bridge, "10.244.50.1/24") {
		t.Errorf("cni0 did not follow:\n%s", bridge)
	}
}

func TestANodeWithoutAUsablePodCIDRWaits(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode(lab.NodeOptions{Stopped: true, PodCIDRs: []netip.Prefix{}})
	n.Agent.Launch()
	unready(t, n, "has no podCIDR; run kube-controller-manager with --allocate-node-cidrs")
	n.Patch(`{"spec": {"podCIDR": "172.30.1.0/24", "podCIDRs": ["172.30.1.0/24"]}}`)
	unready(t, n, "172.30.1.0/24")
	if made := n.Sh("ip -o link | grep flannel || true; nft list ruleset; ip route show proto 116"); made != "" || n.Annotation("backend-type") != "" {
		t.Errorf("the node was changed while it waited:\n%s", made)
	}
	n.Unregister()
	n.PodCIDRs = []netip.Prefix{c.Subnet(lab.IPv4, 1)}
	n.Register()
	converged(t, c, n)
	lab.Reach(t, n.AddPod(), c.Outside)
}

func TestStatusUpdatesAndRestartsWriteNothing(t *testing.T) {
	p := newPair(t)
	create(t, p.Cluster, ghost(p.Cluster, 100))
	converged(t, p.Cluster, p.a)
	equal(t, "the number of conditions", 2, func() int { return len(p.a.Object().Status.Conditions) })
	version := p.a.Object().ResourceVersion
	routes := make(chan netlink.RouteUpdate, 100)
	p.a.Must(func() error { return netlink.RouteSubscribe(routes, t.Context().Done()) })

	for i := range 50 {
		patch := fmt.Appendf(nil, `{"status": {"nodeInfo": {"bootID": "%d"}}}`, i)
		if _, err := p.Kube.CoreV1().Nodes().Patch(t.Context(), "ghost100", types.MergePatchType, patch, metav1.PatchOptions{}, "status"); err != nil {
			t.Fatal(err)
		}
		if i == 25 {
			p.a.Agent.Restart()
		}
	}
	marker := ghost(p.Cluster, 101)
	create(t, p.Cluster, marker)
	converged(t, p.Cluster, p.a)
	for update := range routes {
		if update.Gw == nil {
			continue // The kernel's own, for link-local addresses.
		}
		if !strings.Contains(strings.Join(marker.Spec.PodCIDRs, " "), update.Dst.String()) {
			t.Errorf("the agent wrote the route %s", update.Route)
		}
		break
	}
	if now := p.a.Object().ResourceVersion; now != version {
		t.Errorf("the agent wrote to its Node: version %s, then %s", version, now)
	}
	if log := p.a.Agent.Log(); strings.Contains(log, "level=WARN") {
		t.Errorf("a healthy agent warned:\n%s", log)
	}
}

func TestKillingTheAgentAtAnyPointLosesNoPacket(t *testing.T) {
	p := newPair(t)
	var streams []*lab.Stream
	for _, family := range lab.DualStack {
		streams = append(streams, p.podA.Stream(p.podB.Echo(family)), p.podB.Stream(p.podA.Echo(family)), p.podA.Stream(p.Outside.Echo(family)))
	}
	for _, point := range []string{"", "starting twill", "msg=leased", "msg=ready"} {
		p.a.Agent.Kill()
		p.a.Agent.Launch()
		p.a.Agent.WaitLog(point)
	}
	p.a.Agent.Restart()
	p.a.Agent.Stop()
	lab.Reach(t, p.a.AddPod(), p.podB)
	for i, stream := range streams {
		if loss := stream.Stop(); loss.Lost > 0 {
			t.Errorf("stream %d lost %+v", i, loss)
		}
	}
}
