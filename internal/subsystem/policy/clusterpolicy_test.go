package policy_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/subnet"
)

// shop returns a model with shop/web on this node, and shop/db on another.
func shop(t *testing.T) model {
	m, web := newModel(t), newPod("shop", "web", 0, 2, nil)
	m.putNamespace(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}})
	m.putPod(web)
	m.putPod(newPod("shop", "db", 2, 2, nil))
	m.compile(attach(web))
	return m
}

func TestExplainNamesEachTierThatHadASay(t *testing.T) {
	m := shop(t)
	m.putClusterSpec("delegate", `{tier: Admin, subject: {namespaces: {}}, ingress: [{name: pods, action: Pass, from: [{namespaces: {}}]}]}`)
	m.putClusterSpec("closed", `{tier: Baseline, subject: {namespaces: {}}, ingress: [{action: Deny, from: [{namespaces: {}}]}]}`)
	const want = `Admin policy delegate, rule spec.ingress[0] "pods" passes; then Baseline policy closed, rule spec.ingress[0]`
	if got := m.explain("shop/web", "shop/db", "80").Ingress; got.Allowed || got.Reason != want || got.Tier != "Baseline" || got.Policies[0] != "closed" {
		t.Errorf("got %+v", got)
	}
}

func TestWhatIsNotUnderstoodFailsClosed(t *testing.T) {
	// Each would match port 80 of shop/db at most.
	for fault, rule := range map[string]string{
		`"serviceAccounts"`:             `to: [{namespaces: {}}, {serviceAccounts: {}}]`,
		"a selector of an unknown kind": `to: [{}]`,
		"no peers":                      `to: []`,
		`"icmp"`:                        `to: [{namespaces: {}}], protocols: [{icmp: {}}]`,
		"a protocol of an unknown kind": `to: [{namespaces: {}}], protocols: [{}]`,
		"a port of an unknown kind":     `to: [{namespaces: {}}], protocols: [{tcp: {destinationPort: {}}}]`,
		`"sourcePort"`:                  `to: [{namespaces: {}}], protocols: [{tcp: {destinationPort: {number: 80}, sourcePort: {number: 1}}}]`,
		`"schedule"`:                    `to: [{namespaces: {}}], schedule: nightly`,
		`unknown operator "Like"`:       `to: [{namespaces: {matchExpressions: [{key: a, operator: Like}]}}]`,
		`"nonsense" is not a network`:   `to: [{networks: [nonsense]}]`,
	} {
		for action, after := range map[string]string{"Accept": "Deny", "Deny": "Accept", "Pass": "Accept"} {
			m := shop(t)
			p := m.putClusterSpec("odd", fmt.Sprintf(`{tier: Admin, subject: {namespaces: {}}, egress: [{action: %s, %s}, {action: %s, to: [{namespaces: {}}]}]}`, action, rule, after))
			pod, outside := m.explain("shop/web", "shop/db", "80"), m.explain("shop/web", "192.0.2.1", "9/udp")
			if pod.Allowed || outside.Allowed != (action == "Accept") || !strings.Contains(p.Fault, fault) {
				t.Errorf("%s with %s: fault %q\nto a pod: %+v\nto outside: %+v", action, rule, p.Fault, pod, outside)
			}
		}
	}
}

func TestAnUnknownSpecKeepsOnlyWhatDenies(t *testing.T) {
	for fault, spec := range map[string]string{
		`unknown tier "Audit"`: `tier: Audit, subject: {namespaces: {}}`,
		`"workloads"`:          `tier: Admin, subject: {workloads: {}}`,
		`"dryRun"`:             `tier: Admin, subject: {namespaces: {}}, dryRun: true`,
	} {
		m := shop(t)
		p := m.putClusterSpec("odd", `{`+spec+`, egress: [{action: Accept, to: [{namespaces: {}}]}, {action: Deny, to: [{namespaces: {}}]}]}`)
		if m.explain("shop/web", "shop/db", "80").Allowed || !m.explain("shop/web", "192.0.2.1", "80").Allowed || !strings.Contains(p.Fault, fault) {
			t.Errorf("%s: fault %q, rules %+v", spec, p.Fault, p.Rules)
		}
	}
}

func TestADenyOfPodsCoversThoseThatAreNotKnownYet(t *testing.T) {
	m := shop(t)
	m.SetPodNetworks(subnet.Networks{netip.MustParsePrefix("10.244.0.0/16")})
	m.putClusterSpec("banned", `{tier: Admin, subject: {namespaces: {}}, ingress: [{action: Deny, from: [{pods: {podSelector: {matchLabels: {role: banned}}}}]}]}`)
	m.putPod(newPod("unlisted", "pod", 2, 3, nil))
	m.putPod(newPod("shop", "last", 2, 4, nil))
	m.putPod(newPod("shop", "next", 2, 4, map[string]string{"role": "banned"}))
	for source, allowed := range map[string]bool{
		"shop/db": true, "192.0.2.1": true, "10.244.2.0": true, "10.244.2.1": true,
		"10.244.2.9": false, "unlisted/pod": false, "10.244.2.4": false,
	} {
		if got := m.explain(source, "shop/web", "80").Ingress; got.Allowed != allowed {
			t.Errorf("from %s: %+v", source, got)
		}
	}
}

func TestExplainTakesADomainName(t *testing.T) {
	m := shop(t)
	m.putClusterSpec("out", `{tier: Admin, subject: {namespaces: {}}, egress: [{action: Deny, to: [{networks: [192.0.2.7/32]}]},
		{action: Accept, to: [{domainNames: [Kubernetes.IO., "*.example.com"]}]}, {action: Deny, to: [{networks: [0.0.0.0/0]}]}]}`)
	for name, allowed := range map[string]bool{
		"kubernetes.io": true, "KUBERNETES.io.": true, "www.kubernetes.io": false, "my-kubernetes.io": false,
		"a.example.com": true, "a.b.example.com": true, "example.com": false, "anexample.com": false,
	} {
		got := m.explain("shop/web", name, "443")
		if got.Allowed != allowed || strings.Contains(got.Egress.Reason, "depending on its address: Admin policy out, rule spec.egress[0]") != allowed {
			t.Errorf("%s: %+v", name, got)
		}
	}
	if got := m.explain("shop/db", "198.51.100.1", "443"); !strings.Contains(got.Egress.Reason, "only its node knows") {
		t.Errorf("from another node's pod: %+v", got)
	}

	p := m.putClusterSpec("out", `{tier: Admin, subject: {namespaces: {}}, egress: [{action: Pass, to: [{domainNames: [kubernetes.io]}]}]}`)
	if m.explain("shop/web", "shop/db", "80").Allowed || !strings.Contains(p.Fault, "only for Accept") {
		t.Errorf("a Pass with domainNames does not fail closed: %q", p.Fault)
	}
}

func TestAPodWaitsForItsNamespaceWhileThereAreClusterPolicies(t *testing.T) {
	m, pod := shop(t), newPod("fresh", "web", 0, 3, nil)
	m.putPod(pod)
	m.putClusterSpec("tenants", `{tier: Admin, subject: {namespaces: {matchLabels: {tenant: a}}}, egress: [{action: Deny, to: [{namespaces: {}}]}]}`)
	if endpoint := m.compile(attach(pod)).Endpoints[0]; endpoint.Identified != nil || !strings.Contains(endpoint.Waiting, "namespace") {
		t.Errorf("got %+v", endpoint)
	}
}
