package policy_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/types"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/connections"
	"twill/internal/lab"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/enforcer"
)

func (s *site) connections(node *lab.Node, flags ...string) (report connections.Report) {
	s.t.Helper()
	s.must(json.Unmarshal([]byte(node.Run(lab.Binary("twill"), append([]string{"connections", "--json"}, flags...)...)), &report))
	return report
}

// lines has a line like "denied default/a -> default/b 80/TCP via default/svc:80 by [default/db] x3" for each connection.
func lines(report connections.Report) (all []string) {
	for _, c := range report.Connections {
		line := fmt.Sprint(c.Verdict, " ", c.Source, " -> ", c.Destination, " ", c.PortName())
		if c.Service != "" {
			line += " via " + c.Service
		}
		all = append(all, fmt.Sprint(line, " by ", c.Policies, " x", c.Count))
	}
	return all
}

// missing returns an error unless each of want starts a line.
func missing(report connections.Report, want ...string) error {
	for _, start := range want {
		if !slices.ContainsFunc(lines(report), func(line string) bool { return strings.HasPrefix(line, start) }) {
			return fmt.Errorf("no %q in:\n%s\nnotes: %q", start, strings.Join(lines(report), "\n"), report.Notes)
		}
	}
	return nil
}

// record runs a command while use makes traffic, ends it as Ctrl-C would, and returns what it then printed.
func (s *site) record(node *lab.Node, use func(), args ...string) string {
	s.t.Helper()
	command := node.Process(lab.Binary("twill"), append(args, "--for=1h")...)
	// A second watch shows when the agent has passed on the last of the traffic.
	witness := node.Process(lab.Binary("twill"), "connections", "--watch", "--port=9")
	command.Launch()
	command.WaitLog("Watching for")
	use()
	witness.Launch()
	marker := s.addPod(slices.Index(s.nodes, node), lab.PodOptions{Namespace: "markers"})
	for _, protocol := range []policy.Protocol{policy.UDP, policy.TCP, policy.SCTP} {
		lab.Eventually(s.t, func() error {
			s.must(s.probe(marker.Host, netip.AddrPortFrom(s.Outside.IPs[0], 9), protocol, true).send(newID()))
			if !strings.Contains(witness.Log(), "9/"+protocol.String()) {
				return fmt.Errorf("the watch has printed only:\n%s", witness.Log())
			}
			return nil
		})
	}
	witness.Stop()
	command.Signal(os.Interrupt)
	if code := command.Wait(); code != 0 {
		s.t.Fatalf("%v ended with %d:\n%s", args, code, command.Log())
	}
	_, printed, _ := strings.Cut(command.Log(), "\n")
	return printed
}

func named(name, role string) lab.PodOptions {
	return lab.PodOptions{Name: name, Labels: map[string]string{"role": role}}
}

func TestDeniedConnectionsAreRecorded(t *testing.T) {
	t.Parallel()
	for mode, verdict := range map[string]string{"enforce": "denied", "audit": "audited"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, 2, lab.Options{Families: lab.DualStack, KubeProxy: "nftables", Flags: []string{"--network-policy=" + mode}})
			node, db, jailed, far := s.nodes[0], s.addPod(0, named("db", "db")), s.addPod(0, named("jailed", "jailed")), s.addPod(1, named("far", "other"))
			service := s.AddService(lab.EchoPort, db)
			jailed.WaitDial("tcp", service.Addr(lab.IPv4))
			lab.Reach(t, far, db)
			subscriber := s.addPod(0, named("subscriber", "other"))
			subscriber.Subscribe(db.Host, lab.IPv4, 100*time.Millisecond)
			s.putPolicy("db", onlyTrustedReachDB)
			s.putPolicy("jail", jailedReachNothing)
			s.waitPod(jailed, func(p enforcer.PodStatus) bool { return len(p.Egress) == 1 })

			send := func(from *lab.Host, to netip.AddrPort) { s.must(s.probe(from, to, policy.UDP, false).send(newID())) }
			lab.Eventually(t, func() error {
				send(jailed.Host, service.Addr(lab.IPv4))
				send(jailed.Host, netip.AddrPortFrom(s.Outside.IP(lab.IPv6), 53))
				send(s.nodes[1].Host, netip.AddrPortFrom(db.IP(lab.IPv4), 81))
				return missing(s.connections(node, "--denied"),
					verdict+" default/jailed -> default/db 7/UDP by [default/",
					fmt.Sprint(verdict, " default/jailed -> ", s.Outside.IP(lab.IPv6), " 53/UDP by [default/jail]"),
					verdict+" node node2 -> default/db 81/UDP by [default/db]")
			})
			// A stream of replies is shown as the connection that it belongs to.
			lab.Eventually(t, func() error { return missing(s.connections(node), verdict+" default/subscriber -> default/db") })
			for range 3 {
				send(far.Host, netip.AddrPortFrom(db.IP(lab.IPv6), 80))
			}
			want := []string{verdict + " default/far -> default/db 80/UDP by [default/db] x3"}
			for _, filter := range [][]string{{"--port=80"}, {"--pod=default/far", "--port=80", "-n", "default"}} {
				lab.Eventually(t, func() error {
					if got := lines(s.connections(node, append(filter, "--denied")...)); !slices.Equal(got, want) {
						return fmt.Errorf("with %v: got %q, want %q", filter, got, want)
					}
					return nil
				})
			}
			if got := lines(s.connections(node, "--denied", "--namespace=other")); len(got) > 0 {
				t.Errorf("another namespace has %q", got)
			}
			if table, _ := node.Twill("connections"); !strings.Contains(table, strings.ToUpper(verdict)) {
				t.Errorf("the table is:\n%s", table)
			}
			node.Agent.WaitLog(`"connection ` + verdict + `" source=default/far destination=default/db port=80/UDP direction=ingress policies=default/db`)
			const series = `twill_policy_namespace_drops_total{direction="ingress",namespace="default"} `
			if metrics, _ := node.Get(lab.HealthURL + "/metrics"); !strings.Contains(metrics, series) || strings.Contains(metrics, series+"0\n") {
				t.Errorf("the metrics are:\n%s", metrics)
			}
		})
	}
}

func TestAScanPushesOutNoOtherRecord(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, db, quiet, scanner := s.nodes[0], s.addPod(0, named("db", "db")), s.addPod(0, named("quiet", "a")), s.addPod(0, named("scanner", "b"))
	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, node)
	send := func(from *lab.Pod, port uint16) {
		_ = s.probe(from.Host, netip.AddrPortFrom(db.IPs[0], port), policy.UDP, false).send(newID()) // A full queue loses one of many.
	}
	const first, second = "denied default/quiet -> default/db 1/UDP", "denied default/quiet -> default/db 2/UDP"
	lab.Eventually(t, func() error {
		send(quiet, 1)
		return missing(s.connections(node, "--denied"), first)
	})
	for port := range uint16(20000) {
		if send(scanner, port+1); port == 15000 {
			send(quiet, 2)
		}
	}
	lab.Eventually(t, func() error { return missing(s.connections(node, "--denied"), first, second) })

	report := s.connections(node, "--denied")
	notes := strings.Join(report.Notes, "\n")
	if len(report.Connections) > 300 || !strings.Contains(notes, "full for "+scanner.IPs[0].String()) || !strings.Contains(notes, "more denied packets") {
		t.Errorf("%d connections, with the notes:\n%s", len(report.Connections), notes)
	}
	if logged := strings.Count(node.Agent.Log(), "connection denied"); logged > 10 || !strings.Contains(node.Agent.Log(), "port=2/UDP") {
		t.Errorf("the log has %d denials:\n%s", logged, node.Agent.Log())
	}
	// The sets that limit the log are full now, and still load.
	node.Sh("(echo flush ruleset; nft list ruleset) > /run/saved.nft; nft -f /run/saved.nft")
}

func TestAllowedConnectionsAreGatheredOnDemand(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack, KubeProxy: "nftables"})
	node, client, near, far := s.nodes[0], s.addPod(0, named("client", "a")), s.addPod(0, named("near", "b")), s.addPod(1, named("far", "b"))
	far.Serve(80)
	service := s.AddService(80, far)
	near.WaitDial("tcp", service.Addr(lab.IPv6))
	busy := client.Stream(far.Echo(lab.IPv4))
	defer busy.Stop()
	lab.Eventually(t, func() error {
		if flows, _ := node.Twill("flows"); !strings.Contains(flows, far.Echo(lab.IPv4).String()) && strings.Contains(flows, "is on") {
			return fmt.Errorf("the stream is not on the fast path:\n%s", flows)
		}
		return nil
	})

	var report connections.Report
	s.must(json.Unmarshal([]byte(s.record(node, func() {
		for range 20 {
			for _, to := range []netip.AddrPort{near.Echo(lab.IPv4), service.Addr(lab.IPv6)} {
				_, err := client.DialWithin(lab.Patience, "tcp", to)
				s.must(err)
			}
		}
		// This pod's status comes after its first connection, and it is gone before the end.
		brief := s.startPod(0, named("brief", "c"))
		brief.WaitDial("udp", near.Echo(lab.IPv4))
		brief.Publish()
		lab.Eventually(t, func() error { return missing(s.connections(node), "allowed default/brief") })
		time.Sleep(time.Second)
		brief.Remove()
	}, "connections", "--json")), &report))
	s.must(missing(report,
		"allowed default/client -> default/far 7/UDP by [] x",
		"allowed default/client -> default/near 7/TCP by [] x20",
		"allowed default/client -> default/far 80/TCP via default/"+service.Name+":80 by [] x20",
		"allowed default/brief -> default/near 7/UDP"))

	node.Run(lab.Binary("twill"), "connections", "--for=1ms", "--graph=/run/map.html")
	if page, _ := node.ReadFile("/run/map.html"); !strings.Contains(page, ">client</text>") {
		t.Errorf("the picture is:\n%s", page)
	}
	// Nothing stays on once nobody looks.
	lab.Eventually(t, func() error {
		if groups := node.Sh(`awk '$2 == 12 && $4 ~ /1$/' /proc/self/net/netlink`); strings.TrimSpace(groups) != "" {
			return fmt.Errorf("something still listens to conntrack:\n%s", groups)
		}
		return nil
	})
}

// addReplica adds a pod of a Deployment in the namespace shop.
func (s *site) addReplica(deployment, hash string) *lab.Pod {
	pod := s.addPod(0, lab.PodOptions{Namespace: "shop", Labels: map[string]string{
		"app": "shop", "tier": deployment, "pod-template-hash": hash, "app.kubernetes.io/version": hash,
	}})
	patch := fmt.Appendf(nil, `{"metadata": {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "%s-%s", "uid": "1", "controller": true}]}}`, deployment, hash)
	_, err := s.Kube.CoreV1().Pods("shop").Patch(s.t.Context(), pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	s.must(err)
	return pod
}

func TestSuggestedPoliciesAllowWhatWasSeenAndNoMore(t *testing.T) {
	t.Parallel()
	s := newSite(t, 1, lab.Options{})
	node, web, api, db := s.nodes[0], s.addReplica("web", "v1"), s.addReplica("api", "v1"), s.addReplica("db", "v1")
	ingress := s.addPod(0, lab.PodOptions{Namespace: "edge", Labels: map[string]string{"app": "no"}})
	dns := s.addPod(0, lab.PodOptions{Namespace: "kube-system", Labels: map[string]string{"k8s-app": "kube-dns"}})
	stranger := s.addPod(0, lab.PodOptions{Namespace: "edge", Labels: map[string]string{"app": "stranger"}})
	type use struct {
		from, to *lab.Host
		protocol policy.Protocol
		port     uint16
	}
	application := func() []use {
		return []use{
			{ingress.Host, web.Host, policy.TCP, 80}, {web.Host, api.Host, policy.TCP, 8080}, {web.Host, api.Host, policy.UDP, 8125},
			{api.Host, db.Host, policy.TCP, 5432}, {api.Host, s.Outside, policy.TCP, 443}, {api.Host, dns.Host, policy.UDP, 53},
		}
	}
	probeOf := func(u use, allowed bool) probe {
		return s.probe(u.from, netip.AddrPortFrom(u.to.IPs[0], u.port), u.protocol, allowed)
	}
	suggested := s.record(node, func() {
		for _, u := range application() {
			s.eventually([]probe{probeOf(u, true)})
		}
		lab.Reach(t, node, web)
	}, "policy", "suggest", "shop")
	if strings.Count(suggested, "kind: NetworkPolicy") != 4 || strings.Contains(suggested, "Warning") || strings.Count(suggested, "ipBlock") != 1 {
		t.Errorf("the suggestion is:\n%s", suggested)
	}
	t.Log(suggested)
	s.API.Apply(suggested)

	// The next release of each tier has other pods, with other passing labels.
	web, api, db = s.addReplica("web", "v2"), s.addReplica("api", "v2"), s.addReplica("db", "v2")
	inShop := []*lab.Host{web.Host, api.Host, db.Host}
	for _, from := range append(inShop, ingress.Host, stranger.Host) {
		var probes []probe
		for _, to := range append(inShop, ingress.Host, dns.Host, s.Outside) {
			if from == to || !slices.Contains(inShop, from) && !slices.Contains(inShop, to) {
				continue
			}
			for _, port := range []uint16{53, 80, 443, 5432, 8080, 8125} {
				for _, protocol := range []policy.Protocol{policy.TCP, policy.UDP} {
					u := use{from, to, protocol, port}
					probes = append(probes, probeOf(u, slices.Contains(application(), u) || to == dns.Host && port == 53))
				}
			}
		}
		s.eventually(probes)
	}
}
