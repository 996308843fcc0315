package policy_test

import (
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/subsystem/policy"
)

var trusted = map[string]string{"role": "trusted"}

// guarded returns a model in which shop/db, on node 2, admits only trusted pods.
func guarded(t *testing.T) model {
	m := newModel(t)
	m.putPod(newPod("shop", "db", 2, 2, map[string]string{"role": "db"}))
	m.putSpec("shop", "db", `{podSelector: {matchLabels: {role: db}}, ingress: [{ports: [{port: 9}]}, {from: [{podSelector: {matchLabels: {role: trusted}}}]}]}`)
	return m
}

func TestExplainNamesThePolicyAndRule(t *testing.T) {
	m := guarded(t)
	m.putPod(newPod("shop", "web", 1, 2, trusted))
	want := policy.Verdict{
		Allowed: true, Connection: "shop/web (10.244.1.2) -> shop/db (10.244.2.2) 53/UDP",
		Egress:  policy.Decision{Allowed: true, Reason: "no policy isolates shop/web"},
		Ingress: policy.Decision{Allowed: true, Reason: "policy shop/db, rule spec.ingress[1]", Tier: "NetworkPolicy", Policies: []string{"shop/db"}, Rule: "spec.ingress[1]"},
	}
	if got := m.explain("shop/web", "shop/db", "53/udp"); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
	if got := m.explain("192.0.2.1", "shop/db", "ICMP"); got.Allowed || got.Ingress.Reason != "no rule matches in shop/db" {
		t.Errorf("from outside: %+v", got)
	}
}

func TestBadQueriesNameTheirFault(t *testing.T) {
	m := guarded(t)
	for want, query := range map[string]policy.Query{
		`"0" is not a port`:       {Source: "shop/db", Destination: "shop/db", Port: "0"},
		`"65536" is not a port`:   {Source: "shop/db", Destination: "shop/db", Port: "65536"},
		`"8/icmp" is not a port`:  {Source: "shop/db", Destination: "shop/db", Port: "8/icmp"},
		`"80/http" is not a port`: {Source: "shop/db", Destination: "shop/db", Port: "80/http"},
		"NAMESPACE/NAME":          {Source: "db", Destination: "shop/db", Port: "80"},
		`no running pod "shop/x"`: {Source: "shop/db", Destination: "shop/x", Port: "80"},
		"no IP version in common": {Source: "192.0.2.1", Destination: "2001:db8::1", Port: "80"},
	} {
		if _, err := m.Resolve(query); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", query, err, want)
		}
	}
	if verdict, err := policy.Unrestricted(policy.Query{Source: "shop/db", Destination: "web", Port: "80"}, ""); err == nil {
		t.Errorf("with no policies, a bad query got %+v", verdict)
	}
}

func TestASharedAddressGetsOnlyWhatAllItsLivePodsGet(t *testing.T) {
	m := guarded(t)
	old, next := newPod("shop", "old", 1, 2, trusted), newPod("shop", "next", 1, 2, nil)
	m.putPod(old)
	m.putPod(next)
	if m.explain("10.244.1.2", "shop/db", "80").Ingress.Allowed {
		t.Error("the next pod inherited the old one's label")
	}
	old.Labels, old.DeletionTimestamp, next.Labels = nil, new(metav1.Now()), trusted
	m.putPod(old)
	m.putPod(next)
	if !m.explain("10.244.1.2", "shop/db", "80").Allowed {
		t.Error("a terminating pod holds back the address's next one")
	}
}

func TestWhenALocalPodGetsAVerdict(t *testing.T) {
	pod := newPod("shop", "web", 0, 2, nil)
	edited := func(edit func(*corev1.Pod)) *corev1.Pod {
		p := pod.DeepCopy()
		edit(p)
		return p
	}
	unreported, last := edited(func(p *corev1.Pod) { p.Status.PodIPs = nil }), newPod("shop", "last", 0, 2, nil)
	for name, test := range map[string]struct {
		known      []*corev1.Pod
		identified bool
	}{
		"before its address reaches the API":    {[]*corev1.Pod{unreported}, true},
		"not before it arrives":                 {nil, false},
		"not as an earlier pod of its name":     {[]*corev1.Pod{edited(func(p *corev1.Pod) { p.UID = "earlier" })}, false},
		"not once it has ended":                 {[]*corev1.Pod{edited(func(p *corev1.Pod) { p.Status.Phase = corev1.PodFailed })}, false},
		"not while others take it for the last": {[]*corev1.Pod{unreported, last}, false},
		"once others can tell":                  {[]*corev1.Pod{pod, last}, true},
		"as the mirror of a static pod": {[]*corev1.Pod{edited(func(p *corev1.Pod) {
			p.UID, p.Annotations = "mirror", map[string]string{corev1.MirrorPodAnnotationKey: string(pod.UID)}
		})}, true},
	} {
		m := newModel(t)
		for _, known := range test.known {
			m.putPod(known)
		}
		endpoint := m.compile(attach(pod)).Endpoints[0]
		if identified := endpoint.Identified != nil; identified != test.identified || identified != (endpoint.Waiting == "") {
			t.Errorf("%s: identified=%t, waiting=%q", name, identified, endpoint.Waiting)
		}
		if got := m.explain("192.0.2.1", "10.244.0.2", "80"); got.Allowed != test.identified {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

func TestAnUnknownNamespaceMatchesNoSelector(t *testing.T) {
	m := guarded(t)
	m.putSpec("shop", "db", `{ingress: [{from: [{namespaceSelector: {matchExpressions: [{key: banned, operator: DoesNotExist}]}}]}]}`)
	m.putPod(newPod("fresh", "web", 1, 2, nil))
	if m.explain("fresh/web", "shop/db", "80").Allowed {
		t.Error("allowed before the namespace's labels were known")
	}
	m.putNamespace(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "fresh"}})
	if !m.explain("fresh/web", "shop/db", "80").Allowed {
		t.Error("denied after the namespace arrived")
	}
}

func TestOddRulesNeverWiden(t *testing.T) {
	for rule, allowed := range map[string]bool{
		`{from: [{}]}`:                                                       false,
		`{ports: [{protocol: QUIC}]}`:                                        false,
		`{from: [{ipBlock: {cidr: nonsense}}]}`:                              false,
		`{from: [{ipBlock: {cidr: "::/0"}}]}`:                                false,
		`{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [nonsense]}}]}`:         false,
		`{from: [{ipBlock: {cidr: 0.0.0.0/0, except: [192.000.002.9/24]}}]}`: false,
		`{from: [{ipBlock: {cidr: 192.0.2.200/24}}]}`:                        true,
		`{from: [{ipBlock: {cidr: "::ffff:192.0.2.0/120"}}]}`:                true,
	} {
		m := guarded(t)
		m.putSpec("shop", "db", "{ingress: ["+rule+"]}")
		if got := m.explain("192.0.2.1", "shop/db", "80"); got.Allowed != allowed {
			t.Errorf("%s: %+v", rule, got)
		}
	}
}

func TestNamedPortsIncludeThoseOfSidecarsOnly(t *testing.T) {
	m := newModel(t)
	pod := newPod("shop", "db", 2, 2, nil)
	pod.Spec.InitContainers = []corev1.Container{
		{Ports: []corev1.ContainerPort{{Name: "setup", ContainerPort: 81}}},
		{Ports: []corev1.ContainerPort{{Name: "proxy", ContainerPort: 82}}, RestartPolicy: new(corev1.ContainerRestartPolicyAlways)},
	}
	m.putPod(pod)
	m.putSpec("shop", "db", `{ingress: [{ports: [{port: setup}, {port: proxy}]}]}`)
	if setup, proxy := m.explain("192.0.2.1", "shop/db", "81"), m.explain("192.0.2.1", "shop/db", "82"); setup.Allowed || !proxy.Allowed {
		t.Errorf("setup: %+v\nproxy: %+v", setup, proxy)
	}
}

func TestNodesAreNotPeersButReachTheirOwnPods(t *testing.T) {
	m := guarded(t)
	db, daemon := newPod("shop", "db", 2, 2, map[string]string{"role": "db"}), newPod("shop", "daemon", 1, 2, trusted)
	db.Status.HostIPs = []corev1.HostIP{{IP: "192.0.2.2"}}
	daemon.Spec.HostNetwork, daemon.Status.PodIPs = true, []corev1.PodIP{{IP: "192.0.2.1"}}
	m.putPod(db)
	m.putPod(daemon)
	if other, own := m.explain("192.0.2.1", "shop/db", "80"), m.explain("192.0.2.2", "shop/db", "80"); other.Allowed || !own.Allowed {
		t.Errorf("another node: %+v\nits own: %+v", other, own)
	}
}
