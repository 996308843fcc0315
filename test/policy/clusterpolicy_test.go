package policy_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"

	"twill/internal/lab"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/enforcer"
)

func (s *site) defineClusterPolicies() {
	s.API.DefineClusterPolicies()
	s.hasClusterPolicies = true
}

func (s *site) putClusterPolicy(p *v1beta1.ClusterNetworkPolicy) {
	s.t.Helper()
	spec, err := json.Marshal(p.Spec)
	s.must(err)
	s.putClusterSpec(p.Name, string(spec))
}

func (s *site) putClusterSpec(name, spec string) {
	s.t.Helper()
	s.API.Apply(fmt.Sprintf("apiVersion: %s\nkind: ClusterNetworkPolicy\nmetadata: {name: %s}\nspec: %s", v1beta1.GroupVersion, name, spec))
}

func (s *site) deleteClusterPolicy(name string) {
	s.t.Helper()
	s.must(s.API.ClusterPolicies().Delete(s.t.Context(), name, metav1.DeleteOptions{}))
}

// example returns the manual's policy of a name.
func (s *site) example(name string) string {
	s.t.Helper()
	manual, err := os.ReadFile("../../docs/cluster-policy.md")
	s.must(err)
	for block := range strings.SplitSeq(string(manual), "```") {
		if manifest, isYAML := strings.CutPrefix(block, "yaml\n"); isYAML && strings.Contains(manifest, "\n  name: "+name+"\n") {
			return manifest
		}
	}
	s.t.Fatalf("the manual has no policy %s", name)
	return ""
}

func (s *site) setTenant(namespace, tenant string) {
	s.t.Helper()
	patch := fmt.Appendf(nil, `{"metadata": {"labels": {"tenant": %q}}}`, tenant)
	_, err := s.Kube.CoreV1().Namespaces().Patch(s.t.Context(), namespace, types.MergePatchType, patch, metav1.PatchOptions{})
	s.must(err)
}

// A documentation address of the lab's Outside host stands in for the cloud's.
func TestTheManualsMetadataExample(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"enforce", "audit"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, 1, lab.Options{Flags: []string{"--network-policy=" + mode}})
			node, pod, metadata := s.nodes[0], s.addPod(0), netip.MustParseAddrPort("192.0.2.254:80")
			s.Outside.Sh("ip address add %s dev lo", metadata.Addr())
			s.eventually(s.toAddress(pod.Host, metadata, true))

			s.defineClusterPolicies()
			s.putPolicy("anything", `{podSelector: {}, policyTypes: [Egress], egress: [{}]}`)
			s.API.Apply(strings.Replace(s.example("no-metadata"), "169.254.169.254", metadata.Addr().String(), 1))
			s.waitPod(pod, func(p enforcer.PodStatus) bool {
				return slices.Equal(p.Egress, []string{"Admin:no-metadata", "anything"})
			})
			s.already(s.toAddress(pod.Host, metadata, mode == "audit"), s.between(pod.Host, s.Outside, true))

			const rule = `spec.egress[0] "metadata"`
			if got, err := status(node); len(got.Rules) != 1 || got.Rules[0].Rule != rule || got.Rules[0].Packets < 2 || got.Rules[0].Packets != got.Drops.Egress {
				t.Errorf("status: %+v, %v", got, err)
			}
			if text, _ := node.Exec(lab.Binary("twill"), "policy", "status"); !strings.Contains(text, rule) {
				t.Errorf("policy status:\n%s", text)
			}
			text, err := node.Exec(lab.Binary("twill"), "policy", "explain", "default/"+pod.Name, metadata.Addr().String(), "80")
			if err == nil || !strings.Contains(text, "Admin policy no-metadata, rule "+rule) {
				t.Errorf("policy explain: %v\n%s", err, text)
			}

			s.deletePolicy("anything")
			s.API.UndefineClusterPolicies()
			s.waitState(enforcer.Idle, node)
			if hasRules(node) {
				t.Error("rules outlast the definition")
			}
		})
	}
}

func TestTheManualsTenantExample(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	in := func(namespace string) lab.PodOptions { return lab.PodOptions{Namespace: namespace} }
	blue, alsoBlue, red, system := s.addPod(0), s.addPod(1, in("blue-2")), s.addPod(1, in("red")), s.addPod(1, in("system"))
	for namespace, tenant := range map[string]string{"default": "blue", "blue-2": "blue", "red": "red"} {
		s.setTenant(namespace, tenant)
	}
	s.defineClusterPolicies()
	s.API.Apply(s.example("tenant-blue"))
	s.eventually(s.denied(red, blue), s.denied(red, alsoBlue), s.allowed(alsoBlue, blue), s.allowed(system, blue), s.allowed(blue, red))

	// Blue's node can't know whose address this is, and its own node lets it out.
	unlisted := s.addPod(1, in("red"))
	object := unlisted.Object()
	object.Status.PodIP, object.Status.PodIPs = "", nil
	_, err := s.Kube.CoreV1().Pods("red").UpdateStatus(t.Context(), object, metav1.UpdateOptions{})
	s.must(err)
	lab.Eventually(t, func() error {
		if text, _ := s.nodes[0].Exec(lab.Binary("twill"), "policy", "explain", unlisted.IPs[0].String(), "default/"+blue.Name, "80"); !strings.Contains(text, "denied: "+unlisted.IPs[0].String()) {
			return errors.New(text)
		}
		return nil
	})
	s.already(s.allowed(unlisted, system), s.denied(unlisted, blue))
	for _, family := range s.Options.Families {
		reach(s.nodes[1].Host, blue.Echo(family))
	}

	s.nodes[0].Agent.Restart()
	s.already(s.denied(red, blue), s.allowed(alsoBlue, blue))
	s.setTenant("blue-2", "green")
	s.eventually(s.denied(alsoBlue, blue), s.allowed(red, alsoBlue))
	s.putPolicy("red-may", `{podSelector: {}, ingress: [{from: [{namespaceSelector: {matchLabels: {tenant: red}}}]}]}`)
	s.eventually(s.allowed(red, blue), s.denied(alsoBlue, blue))
}

// Each case has its policies, and what a client then reaches of a server. It is
// tried as the server's ingress, and as the client's egress.
func TestTiersPrioritiesAndActions(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{})
	s.defineClusterPolicies()
	ports := []corev1.ContainerPort{{Name: "web", ContainerPort: 8080, Protocol: "TCP"}, {Name: "dns", ContainerPort: 8081, Protocol: "UDP"}}
	client, server, other := s.addPod(0, asTrusted), s.addPod(1, lab.PodOptions{Labels: asDB.Labels, Ports: ports}), s.addPod(0)

	const all = "TCP/8080 TCP/8081 UDP/8080 UDP/8081 SCTP/8080 SCTP/8081"
	on := func(protocols string) string { return ", protocols: [" + protocols + "]" }
	one := func(protocol string) string { return on("{" + protocol + ": {destinationPort: {number: 8080}}}") }
	type tiered struct {
		tier     string
		priority int
		rules    []string
	}
	admin := func(priority int, rules ...string) tiered { return tiered{"Admin", priority, rules} }
	baseline := func(priority int, rules ...string) tiered { return tiered{"Baseline", priority, rules} }
	cases := []struct {
		name          string
		policies      []tiered
		networkPolicy string
		reached       string
	}{
		{"an earlier rule accepts", []tiered{admin(1, "Accept", "Deny")}, "", all},
		{"an earlier rule denies", []tiered{admin(1, "Deny", "Accept")}, "", ""},
		{"an earlier rule passes", []tiered{admin(1, "Pass"+one("udp"), "Deny")}, "", "UDP/8080"},
		{"a port of each protocol", []tiered{admin(1, "Accept"+one("tcp"), "Accept"+one("sctp"), "Deny")}, "", "TCP/8080 SCTP/8080"},
		{"a range", []tiered{admin(1, "Deny"+on("{tcp: {destinationPort: {range: {start: 8000, end: 8080}}}}, {udp: {destinationPort: {range: {start: 8080, end: 8081}}}}"))}, "", "TCP/8081 SCTP/8080 SCTP/8081"},
		{"named ports", []tiered{admin(1, "Accept"+on("{destinationNamedPort: web}, {destinationNamedPort: dns}"), "Deny")}, "", "TCP/8080 UDP/8081"},
		{"the lower priority is first", []tiered{admin(2, "Deny"), admin(1, "Accept"+one("tcp"))}, "", "TCP/8080"},
		{"equal priorities all apply", []tiered{admin(1, "Deny"+one("tcp")), admin(1, "Deny"+one("udp"))}, "", "TCP/8081 UDP/8081 SCTP/8080 SCTP/8081"},
		{"Pass skips later policies", []tiered{admin(1, "Pass"+one("sctp")), admin(2, "Deny")}, "", "SCTP/8080"},
		{"Admin outranks NetworkPolicy", []tiered{admin(1, "Deny"+one("tcp"), "Accept"+one("udp"))}, "{ports: [{protocol: TCP}]}", "TCP/8081 UDP/8080"},
		{"Pass leaves it to NetworkPolicy", []tiered{admin(1, "Pass", "Deny")}, "{ports: [{port: 8081}]}", "TCP/8081"},
		{"NetworkPolicy outranks Baseline", []tiered{baseline(1, "Accept"+one("udp"), "Deny")}, "{ports: [{port: 8080}]}", "TCP/8080"},
		{"Pass leaves it to Baseline", []tiered{admin(9, "Pass", "Accept"), baseline(1, "Accept"+one("udp"), "Deny")}, "", "UDP/8080"},
		{"Pass in Baseline accepts", []tiered{baseline(2, "Deny"), baseline(1, "Pass"+on("{destinationNamedPort: web}"))}, "", "TCP/8080"},
	}
	for _, side := range []struct{ direction, policyType, peers, own, peer string }{
		{"ingress", "Ingress", "from", "db", "trusted"}, {"egress", "Egress", "to", "trusted", "db"},
	} {
		pods := func(role string) string {
			return "{pods: {namespaceSelector: {}, podSelector: {matchLabels: {role: " + role + "}}}}"
		}
		for _, c := range cases {
			t.Logf("%s: %s", side.direction, c.name)
			for i, p := range c.policies {
				var rules []string
				for _, rule := range p.rules {
					rules = append(rules, fmt.Sprintf("{%s: [%s], action: %s}", side.peers, pods(side.peer), rule))
				}
				s.putClusterSpec(fmt.Sprint("p", i), fmt.Sprintf("{tier: %s, priority: %d, subject: %s, %s: [%s]}", p.tier, p.priority, pods(side.own), side.direction, strings.Join(rules, ", ")))
			}
			// The other direction, and other pods, are left alone.
			probes := s.allowed(server, client)
			if c.networkPolicy != "" {
				s.putPolicy("own", fmt.Sprintf("{podSelector: {matchLabels: {role: %s}}, policyTypes: [%s], %s: [%s]}", side.own, side.policyType, side.direction, c.networkPolicy))
			} else {
				probes = slices.Concat(probes, s.allowed(other, server), s.allowed(client, other))
			}
			for _, protocol := range protocols {
				for _, port := range []uint16{8080, 8081} {
					allowed := strings.Contains(" "+c.reached, fmt.Sprintf(" %s/%d", protocol, port))
					probes = append(probes, s.probe(client.Host, netip.AddrPortFrom(server.IP(lab.IPv4), port), protocol, allowed))
				}
			}
			s.eventually(probes)

			for i := range c.policies {
				s.deleteClusterPolicy(fmt.Sprint("p", i))
			}
			if c.networkPolicy != "" {
				s.deletePolicy("own")
			}
		}
	}
}

func TestNodesAndNetworksAsPeers(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: lab.DualStack})
	s.defineClusterPolicies()
	pod, neighbour, remote := s.addPod(0, asJailed), s.addPod(0), s.addPod(1)
	own, far := s.nodes[0], s.nodes[1]
	_, err := s.Kube.CoreV1().Nodes().Patch(t.Context(), far.Name, types.JSONPatchType, replaceLabels(map[string]string{"role": "storage"}), metav1.PatchOptions{})
	s.must(err)
	for _, tier := range []policy.Tier{policy.AdminTier, policy.BaselineTier} {
		put := func(rules string) {
			s.putClusterSpec("p", fmt.Sprintf("{tier: %s, priority: 1, subject: {pods: {podSelector: {matchLabels: {role: jailed}}}}, egress: [%s]}", tier, rules))
		}
		put(`{action: Pass, to: [{nodes: {matchLabels: {role: storage}}}]}, {action: Deny, to: [{nodes: {}}]}`)
		s.eventually(s.between(pod.Host, own.Host, false), s.between(pod.Host, far.Host, true), s.between(pod.Host, s.Outside, true), s.allowed(pod, remote))
		put(fmt.Sprintf(`{action: Accept, to: [{networks: [%s, "%s"]}]}, {action: Deny, to: [{networks: [0.0.0.0/0, "::/0"]}]}`, far.Subnet(lab.IPv4), far.Subnet(lab.IPv6)))
		s.eventually(s.between(pod.Host, far.Host, false), s.between(pod.Host, s.Outside, false), s.allowed(pod, remote), s.denied(pod, neighbour))
		reach(own.Host, pod.Echo(lab.IPv4))
	}
}

func TestADenyHoldsThroughFaults(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{})
	s.defineClusterPolicies()
	node, db, far := s.nodes[0], s.addPod(0, asDB), s.addPod(1)
	floods := map[string]*lab.Flood{"replies": far.Subscribe(db.Host, lab.IPv4, pause), "requests": far.Flood(db.Host, lab.IPv4, pause)}
	s.waitArrivals(true, floods)

	s.API.Cut()
	s.waitState(enforcer.Stale, node)
	s.putClusterSpec("db", `{tier: Admin, priority: 1, subject: {pods: {podSelector: {matchLabels: {role: db}}}}, ingress: [{action: Deny, from: [{namespaces: {}}]}]}`)
	s.API.Restore()
	s.waitArrivals(false, floods)

	s.waitGuarded(node)
	arrived := func() uint64 { return uint64(floods["replies"].Received.Load() + floods["requests"].Received.Load()) }
	before := arrived()
	node.Sh("nft flush ruleset")
	s.waitArrivals(false, floods)
	node.Agent.Stop()
	node.Sh("nft flush ruleset")
	s.waitArrivals(false, floods)
	node.Agent.Start()
	if s.waitArrivals(false, floods); arrived() != before {
		t.Errorf("%d denied datagrams arrived", arrived()-before)
	}
}
