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

// forgetAddress takes a pod's addresses out of its status.
func (s *site) forgetAddress(pod *lab.Pod) {
	s.t.Helper()
	object := pod.Object()
	object.Status.PodIP, object.Status.PodIPs = "", nil
	_, err := s.Kube.CoreV1().Pods(object.Namespace).UpdateStatus(s.t.Context(), object, metav1.UpdateOptions{})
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
			if err == nil || !strings.Contains(text, " 80/TCP\n  egress   denied   Admin policy no-metadata, rule "+rule) || strings.Contains(text, "arrives") {
				t.Errorf("policy explain: %v\n%s", err, text)
			}
			text, _ = node.Twill("doctor", "default/"+pod.Name, metadata.Addr().String(), "80")
			if strings.Contains(text, "no NetworkPolicy can allow it") != (mode == "enforce") || !strings.Contains(text, rule) {
				t.Errorf("doctor:\n%s", text)
			}
			lab.Eventually(t, func() error {
				if text, _ := node.Twill("connections", "--denied"); !strings.Contains(text, "Admin:no-metadata  "+rule) {
					return fmt.Errorf("no connection has the tier, policy and rule:\n%s", text)
				}
				return nil
			})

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
	s.forgetAddress(unlisted)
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
		put(`{action: Accept, to: [{nodes: {}}], protocols: [{udp: {destinationPort: {number: 8080}}}]}, {action: Deny, to: [{nodes: {}}]}`)
		for _, node := range s.nodes {
			to := netip.AddrPortFrom(node.IP(lab.IPv4), probePort)
			s.eventually([]probe{s.probe(pod.Host, to, policy.UDP, true), s.probe(pod.Host, to, policy.TCP, false)})
		}
		put(`{action: Pass, to: [{nodes: {matchLabels: {role: storage}}}]}, {action: Deny, to: [{nodes: {}}]}`)
		s.eventually(s.between(pod.Host, own.Host, false), s.between(pod.Host, far.Host, true), s.between(pod.Host, s.Outside, true), s.allowed(pod, remote))
		put(fmt.Sprintf(`{action: Accept, to: [{networks: [%s, "%s"]}]}, {action: Deny, to: [{networks: [0.0.0.0/0, "::/0"]}]}`, far.Subnet(lab.IPv4), far.Subnet(lab.IPv6)))
		s.eventually(s.between(pod.Host, far.Host, false), s.between(pod.Host, s.Outside, false), s.allowed(pod, remote), s.denied(pod, neighbour))
		reach(own.Host, pod.Echo(lab.IPv4))
	}
}

// A pod's status gets its address a moment after the pod has it.
func TestAPodThatIsNotKnownYetEscapesNoEgressRule(t *testing.T) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{})
	s.defineClusterPolicies()
	jailed, known := s.addPod(0, asJailed), s.addPod(1)
	unknown := s.addPod(1, lab.PodOptions{Labels: asDB.Labels, Ports: []corev1.ContainerPort{{Name: "web", ContainerPort: probePort, Protocol: "TCP"}}})
	s.forgetAddress(unknown)
	const toDB = `to: [{pods: {namespaceSelector: {}, podSelector: {matchLabels: {role: db}}}}]`
	holds := func(rules string) {
		t.Helper()
		s.putClusterSpec("p", `{tier: Admin, priority: 1, subject: {pods: {podSelector: {matchLabels: {role: jailed}}}}, egress: [`+rules+`]}`)
		s.eventually(s.denied(jailed, unknown), s.allowed(jailed, known))
		if text, err := jailed.Node.Twill("policy", "explain", "default/"+jailed.Name, unknown.IPs[0].String(), fmt.Sprint(probePort)); err == nil || !strings.Contains(text, "Admin policy p") {
			t.Errorf("policy explain: %v\n%s", err, text)
		}
		s.deleteClusterPolicy("p")
	}
	holds(`{action: Deny, ` + toDB + `, protocols: [{destinationNamedPort: web}]}`)
	s.putPolicy("jail", jailedReachNothing)
	s.eventually(s.denied(jailed, known))
	holds(`{action: Pass, ` + toDB + `}, {action: Accept, to: [{networks: [0.0.0.0/0]}]}`)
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
