package bgp_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/subsystem/fastpath"
	"twill/internal/subsystem/policy/enforcer"
)

// A design is one way to route two racks.
type design struct {
	make routerMake
	// The AS numbers of the router, and of the nodes in the second rack.
	routerASN, farASN uint32
	// teaches says that the router gives itself as the next hop. Then the
	// nodes have no default route to fall back on.
	teaches bool
}

// racks has near and neighbor in one rack and far in another, each with a pod.
// The router between them also leads to beyond, which is exempt from
// masquerading, and to stranger, which is not.
type racks struct {
	*lab.Cluster
	design
	router              *router
	farRack             *lab.Segment
	near, neighbor, far *lab.Node
	nearPod, farPod     *lab.Pod
	beyond, stranger    *lab.Host
}

func newRacks(t *testing.T, d design) *racks {
	t.Helper()
	r := &racks{design: d, Cluster: lab.New(t, lab.Options{
		Families: lab.DualStack, Flags: []string{"--network-policy=enforce", "--fast-path=auto"},
		NetConf: `{"NoMasquerade": ["192.168.52.0/24", "fd00:52::/64"]}`,
		Backend: fmt.Sprintf(`{"Type": "bgp", %s, "PasswordFile": %q, "Communities": ["64512:100", "4200000000:1:2"]}`,
			peering(nodeASN, d.routerASN, netip.MustParseAddr(gateway)), passwordFile),
	})}
	r.farRack = r.AddSegment()
	r.beyond, r.stranger = r.AddSegment().AddHost("beyond"), r.AddSegment().AddHost("stranger")
	r.near, r.neighbor = r.AddNode(lab.NodeOptions{Stopped: true}), r.AddNode(lab.NodeOptions{Stopped: true})
	// One rack's sessions run over IPv4 and the other's over IPv6. Each carries both families.
	r.far = r.AddNode(lab.NodeOptions{Stopped: true, Segment: r.farRack, Annotations: map[string]string{
		annotation: "{" + peering(d.farASN, d.routerASN, r.farRack.Gateway(lab.IPv6)) + "}",
	}})
	r.router = d.make(t, r.Outside, routerConfig{asn: d.routerASN, password: password, neighbors: []neighbor{
		{r.near.IP(lab.IPv4), nodeASN}, {r.neighbor.IP(lab.IPv4), nodeASN}, {r.far.IP(lab.IPv6), d.farASN},
	}})
	for node, rack := range map[*lab.Node]*lab.Segment{r.near: r.Underlay, r.neighbor: r.Underlay, r.far: r.farRack} {
		node.WriteFile(passwordFile, password+"\n")
		if d.teaches {
			node.Sh("ip route add 192.168.0.0/16 via %s; ip route add fd00::/24 via %s; ip route del default; ip -6 route del default",
				rack.Gateway(lab.IPv4), rack.Gateway(lab.IPv6))
		}
	}
	startAgents(r.near, r.neighbor, r.far)
	r.nearPod, r.farPod = r.near.AddPod(), r.far.AddPod(lab.PodOptions{Labels: map[string]string{"role": "db"}})
	return r
}

func TestTwoRacks(t *testing.T) {
	t.Parallel()
	type check func(*racks, *testing.T)
	for name, test := range map[string]struct {
		design
		checks []check
	}{
		"BIRD, eBGP, one AS for all racks": {design{bird, routerASN, nodeASN, true}, []check{(*racks).restarts, (*racks).repairs, (*racks).reports}},
		"FRR, eBGP, an AS for each rack":   {design{frr, routerASN, otherRackASN, true}, []check{(*racks).restarts}},
		"BIRD as a reflector":              {design{bird, nodeASN, nodeASN, true}, []check{(*racks).enforcesPolicy, (*racks).keepsDirectRoutes}},
		"FRR as a reflector":               {design{frr, nodeASN, nodeASN, false}, []check{(*racks).takesFastPath}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRacks(t, test.design)
			r.routes(t)
			for _, check := range test.checks {
				check(r, t)
			}
		})
	}
}

func (r *racks) waitFarRoutes(t *testing.T) {
	t.Helper()
	var want []string
	if r.teaches {
		want = routesThrough(r.farRack.Gateway, slices.Concat(r.near.PodCIDRs, r.neighbor.PodCIDRs)...)
	}
	waitRoutes(t, r.far.Host, learned, want...)
}

func (r *racks) routes(t *testing.T) {
	waitRoutes(t, r.Outside, fromDaemon, routesTo(r.near, r.neighbor, r.far)...)
	waitRoutes(t, r.near.Host, direct, routesTo(r.neighbor)...)
	r.waitFarRoutes(t)
	lab.Mesh(t, r.nearPod, r.neighbor.AddPod(), r.farPod)

	for i, family := range lab.DualStack {
		if err := r.nearPod.Transfer(r.farPod.Echo(family), 1<<18); err != nil {
			t.Error(err)
		}
		for _, way := range []struct{ from, to, seenAs *lab.Host }{
			{r.beyond, r.farPod.Host, r.beyond}, {r.stranger, r.farPod.Host, r.stranger},
			{r.farPod.Host, r.beyond, r.farPod.Host}, {r.farPod.Host, r.stranger, r.far.Host},
			{r.near.Host, r.farPod.Host, r.near.Host},
		} {
			if seen := way.from.WaitDial("tcp", way.to.Echo(family)); seen != way.seenAs.IP(family) {
				t.Errorf("%s sees %s as %s, want %s", way.to, way.from, seen, way.seenAs.IP(family))
			}
		}
		waitText(t, func() (string, error) { return r.router.describe(r.far.PodCIDRs[i]), nil }, "64512:100", "4200000000:1:2")
	}
}

func (r *racks) restarts(t *testing.T) {
	// The fast path could carry the streams over a route's brief absence.
	monitor := r.far.Process("ip", "monitor", "route")
	monitor.Start()
	for _, end := range []func(){r.far.Agent.Stop, r.far.Agent.Kill} {
		losingNothing(t, r.farPod, []*lab.Host{r.nearPod.Host, r.beyond}, func() {
			waitHelping := func(want bool) {
				lab.Eventually(t, func() error {
					if r.router.helping() != want {
						return fmt.Errorf("the router keeps stale routes: %t, want %t", !want, want)
					}
					return nil
				})
			}
			end()
			waitHelping(true) // After a NOTIFICATION it would keep none.
			r.far.Agent.Start()
			waitHelping(false)
		})
	}
	if log := monitor.Log(); strings.Contains(log, "metric 2048") {
		t.Errorf("a restart touched learned routes:\n%s", log)
	}
}

func (r *racks) repairs(t *testing.T) {
	r.far.Sh("ip route flush proto 116; ip -6 route flush proto 116")
	r.near.Sh("ip route flush proto 116; ip route add 10.244.99.0/24 via %s proto 116 metric 2048", gateway)
	r.waitFarRoutes(t)
	waitRoutes(t, r.near.Host, direct, routesTo(r.neighbor)...)
	lab.Eventually(t, func() error {
		if routes := r.near.Run("ip", "route"); strings.Contains(routes, "10.244.99.0") {
			return fmt.Errorf("a route that no router taught remains:\n%s", routes)
		}
		return nil
	})
	r.far.Agent.WaitLog("repaired")
	lab.Reach(t, r.nearPod, r.farPod)
}

func (r *racks) reports(t *testing.T) {
	address := r.farRack.Gateway(lab.IPv6).String()
	metric := func(name string, value int) string {
		return fmt.Sprintf("twill_bgp_%s{router=%q} %d\n", name, address, value)
	}
	waitText(t, command(r.far, "status"), address, "AS 65000", "established", "4 routes")
	waitText(t, page(r.far, "/metrics"), metric("session_up", 1), metric("routes_accepted", 4))
	for _, node := range []*lab.Node{r.near, r.far} {
		lab.Eventually(t, func() error {
			if report, err := node.Twill("doctor"); err != nil || !strings.Contains(report, "every session is established") {
				return errors.Join(err, fmt.Errorf("twill doctor on a healthy node:\n%s", report))
			}
			return nil
		})
	}
	if sockets := r.far.Run("ss", "--listening", "--tcp", "--udp", "--numeric", "--processes", "--no-header"); strings.Count(sockets, fmt.Sprintf("pid=%d,", r.far.Agent.Pid())) != 1 {
		t.Errorf("the agent should listen on its health port alone:\n%s", sockets)
	}

	r.router.daemon.Stop()
	waitText(t, page(r.far, "/metrics"), metric("session_up", 0), metric("routes_accepted", 0))
	waitText(t, command(r.far, "doctor"), "the session with "+address)
	waitRoutes(t, r.far.Host, learned)
	told, _ := r.far.Twill("status", "--json")
	if strings.Contains(told+r.far.Agent.FullLog(), password) {
		t.Error("the password is in the status or the log")
	}
}

func (r *racks) enforcesPolicy(t *testing.T) {
	trusted := r.near.AddPod(lab.PodOptions{Labels: map[string]string{"role": "trusted"}})
	r.API.Apply(`{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: db, namespace: default},
  spec: {podSelector: {matchLabels: {role: db}}, ingress: [{from: [{podSelector: {matchLabels: {role: trusted}}}]}]}}`)
	for _, family := range lab.DualStack {
		for _, host := range []*lab.Host{r.nearPod.Host, r.beyond} {
			lab.Eventually(t, func() error {
				if _, err := host.DialWithin(300*time.Millisecond, "tcp", r.farPod.Echo(family)); err == nil {
					return fmt.Errorf("%s still reaches the pod in %s", host, family)
				}
				return nil
			})
		}
	}
	lab.Reach(t, trusted, r.farPod)
	if enforcer.Section.Of(statusOf(t, r.far)).Drops.Ingress == 0 {
		t.Error("the connections failed, but not by policy")
	}
}

// keepsDirectRoutes has the router teach, and then withdraw, a route to a peer on the node's link.
func (r *racks) keepsDirectRoutes(t *testing.T) {
	pod := r.neighbor.AddPod()
	waitRoutes(t, r.near.Host, learned, routesThrough(r.Underlay.Gateway, slices.Concat(r.neighbor.PodCIDRs, r.far.PodCIDRs)...)...)
	for _, family := range lab.DualStack {
		if way := r.near.Run("ip", "route", "get", pod.IP(family).String()); !strings.Contains(way, "via "+r.neighbor.IP(family).String()) {
			t.Errorf("traffic for a peer on the link goes %s", way)
		}
	}
	losingNothing(t, pod, []*lab.Host{r.nearPod.Host}, func() {
		r.router.daemon.Stop()
		waitRoutes(t, r.near.Host, learned)
	})
	waitRoutes(t, r.near.Host, direct, routesTo(r.neighbor)...)
}

func (r *racks) takesFastPath(t *testing.T) {
	for _, family := range lab.DualStack {
		server := r.farPod.Echo(family)
		stream := r.nearPod.Stream(server)
		for _, node := range []*lab.Node{r.near, r.far} {
			lab.Eventually(t, func() error {
				var report fastpath.Report
				text, err := node.Twill("flows", "--json")
				if err := cmp.Or(err, json.Unmarshal([]byte(text), &report)); err != nil {
					return err
				}
				there := slices.ContainsFunc(report.Flows, func(f fastpath.Flow) bool { return f.In.Destination == server && f.Protocol == "udp" && f.Packets > 0 })
				back := slices.ContainsFunc(report.Flows, func(f fastpath.Flow) bool { return f.In.Source == server && f.Protocol == "udp" && f.Packets > 0 })
				if !there || !back {
					return fmt.Errorf("the flow to %s is not on %s's fast path both ways: %s", server, node, text)
				}
				return nil
			})
		}
		stream.WaitFlowing()
		stream.Stop()
	}
}
