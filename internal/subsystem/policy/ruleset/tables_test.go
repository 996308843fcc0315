package ruleset

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"net/netip"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
	"sigs.k8s.io/yaml"

	"twill/internal/journal"
	"twill/internal/kubeapi"
	"twill/internal/lab/sandbox"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/reference"
	"twill/subnet"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var testSubnets = [2]netip.Prefix{netip.MustParsePrefix("10.244.0.0/24"), netip.MustParsePrefix("fd00::/64")}

// A rig is Tables in a network namespace of their own.
type rig struct {
	*Tables
	t           *testing.T
	ns          *sandbox.Namespace
	cluster     *policy.Cluster
	attachments []policy.Attachment
	pods        int
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, ns: sandbox.Isolate(t), cluster: policy.NewCluster()}
	r.Tables = r.newTables()
	return r
}

func (r *rig) newTables() *Tables {
	conn, err := nft.Open()
	r.must(err)
	r.t.Cleanup(func() { _ = conn.Close() })
	return NewTables(conn, journal.New(slog.New(slog.DiscardHandler)), false)
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// addPod adds a pod to a node, of which 0 is this one, and returns its IPv4 address.
func (r *rig) addPod(namespace string, node int) netip.Addr {
	r.pods++
	pod := &policy.Pod{PodID: policy.PodID{Namespace: namespace, Name: fmt.Sprint("pod-", r.pods)}, Addresses: []netip.Addr{
		netip.MustParseAddr(fmt.Sprintf("10.244.%d.%d", node, r.pods+1)), netip.MustParseAddr(fmt.Sprintf("fd00:0:0:%d::%d", node, r.pods+1)),
	}}
	r.cluster.SetNamespace(namespace, &policy.Namespace{})
	r.cluster.SetPod(namespace, pod.Name, pod)
	if node == 0 {
		r.attachments = append(r.attachments, policy.Attachment{Port: r.pods, Bridge: "cni0", Addresses: pod.Addresses, Pod: pod.PodID})
	}
	return pod.Addresses[0]
}

func (r *rig) object(source interface{ Marshal() ([]byte, error) }) kubeapi.Object {
	message, err := source.Marshal()
	r.must(err)
	return kubeapi.Object{Message: message}
}

func (r *rig) putPolicy(namespace, name string, rules ...string) {
	p := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	r.must(yaml.UnmarshalStrict([]byte("ingress: ["+strings.Join(rules, ",")+"]"), &p.Spec))
	r.cluster.SetPolicy(namespace, name, policy.DecodePolicy(r.object(p)))
}

func (r *rig) putClusterPolicy(name string, source *v1beta1.ClusterNetworkPolicy) {
	object := r.object(&metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name}})
	var err error
	object.JSON, err = json.Marshal(source)
	r.must(err)
	r.cluster.SetPolicy("", name, policy.DecodeClusterPolicy(object))
}

func times(n int, format string) (texts []string) {
	for i := range n {
		texts = append(texts, fmt.Sprintf(format, i+1))
	}
	return texts
}

// wideRule has a selector of its own, which matches every pod.
const wideRule = `{from: [{namespaceSelector: {matchExpressions: [{key: k%d, operator: DoesNotExist}]}}]}`

func (r *rig) step() {
	r.t.Helper()
	for holds := false; !holds; {
		plan := policy.Compile(r.cluster, testSubnets, r.attachments)
		r.cluster.SetLocal(plan)
		holds = r.Describe(r.cluster, plan)
	}
	r.must(r.Commit())
}

func (r *rig) settle() {
	r.t.Helper()
	for r.step(); r.Pending(); {
		r.step()
	}
}

func (r *rig) list(what string) string { return r.ns.Sh("nft list %s", what) }

// chainOf returns the chain that the kernel has for a pod's ingress.
func (r *rig) chainOf(addr netip.Addr) string {
	found := regexp.MustCompile(regexp.QuoteMeta(addr.String()) + ` : jump ([^\s,]+)`).FindStringSubmatch(r.list("map inet twill-policy ingress-pods-v4"))
	if found == nil {
		return ""
	}
	return found[1]
}

func (r *rig) members() int {
	return strings.Count(r.list("set inet twill-policy members-v4"), " . 10.")
}

func TestSetsDoNotGrowWithRulesOrPeers(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.addPod("shop", 0)
	r.putPolicy("shop", "small")
	r.settle()
	empty := r.list("table inet twill-policy")

	r.putPolicy("shop", "rules", times(200, `{from: [{podSelector: {matchLabels: {a: v%[1]d}}}, {ipBlock: {cidr: 10.0.%[1]d.0/24}}], ports: [{port: p%[1]d}]}`)...)
	r.putPolicy("shop", "peers", "{from: ["+strings.Join(times(200, `{podSelector: {matchLabels: {b: v%d}}}`), ",")+"]}")
	r.putPolicy("shop", "except", `{from: [{ipBlock: {cidr: "::/0", except: [`+strings.Join(times(200, `"2001:%d::1/128"`), ",")+"]}}]}")
	r.settle()
	full := r.list("table inet twill-policy")
	if before, after := strings.Count(empty, "\tset "), strings.Count(full, "\tset "); after != before+1 {
		t.Errorf("%d sets became %d, where only the exceptions need one", before, after)
	}
	if ranges := strings.Count(full, "::2-2001:"); ranges != 199 {
		t.Errorf("there are %d ranges between 200 exceptions", ranges)
	}

	for _, name := range []string{"rules", "peers", "except"} {
		r.cluster.SetPolicy("shop", name, nil)
	}
	r.settle()
	if left := r.list("table inet twill-policy"); len(left) != len(empty) {
		t.Errorf("something is left behind in:\n%s", left)
	}
}

func TestALargePolicyDelaysOnlyItsOwnPods(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.stepBudget = 10_000
	for range 50 {
		r.addPod("crowd", 1)
	}
	tenant := r.addPod("tenant", 0)
	r.putPolicy("tenant", "p", "{}")
	r.putPolicy("shop", "p", `{from: [{podSelector: {}}]}`)
	r.settle()
	before := r.chainOf(tenant)

	r.putPolicy("tenant", "p", times(20, wideRule)...)
	r.step()
	fresh, freshTenant := r.addPod("shop", 0), r.addPod("tenant", 0)
	r.step()
	if !r.Pending() || r.chainOf(tenant) != before || r.chainOf(freshTenant) != "" || !strings.HasPrefix(r.chainOf(fresh), "ingress/shop/p/") {
		t.Fatalf("pending=%t, with %s", r.Pending(), r.list("map inet twill-policy ingress-pods-v4"))
	}
	for r.chainOf(tenant) == before {
		r.step()
	}
	if want := 20*53 + 1; r.members() != want || r.chainOf(freshTenant) != r.chainOf(tenant) {
		t.Errorf("the pods switched with %d members of %d", r.members(), want)
	}

	r.cluster.SetPolicy("tenant", "p", nil)
	if r.settle(); r.members() != 1 {
		t.Errorf("%d members are left", r.members())
	}
}

func TestManyRulesOrPortsGoInOverSeveralSteps(t *testing.T) {
	t.Parallel()
	const count = 3 * pieceSize
	for _, rules := range [][]string{times(count, `{ports: [{port: %d}]}`), {"{ports: [" + strings.Join(times(count, "{port: %d}"), ",") + "]}"}} {
		r := newRig(t)
		tenant := r.addPod("tenant", 0)
		r.putPolicy("tenant", "p", "{}")
		r.putPolicy("shop", "p", "{}")
		r.settle()
		before := r.chainOf(tenant)

		r.putPolicy("tenant", "p", rules...)
		r.step()
		fresh := r.addPod("shop", 0)
		if r.step(); r.chainOf(tenant) != before || r.chainOf(fresh) == "" {
			t.Fatalf("after two steps: %s", r.list("map inet twill-policy ingress-pods-v4"))
		}
		r.settle()
		table := r.list("table inet twill-policy")
		if ports, pieces := strings.Count(table, "th dport "), strings.Count(r.list("chain inet twill-policy "+r.chainOf(tenant)), "jump "); ports != count || pieces != 3 {
			t.Errorf("the pod has %d ports of %d, in %d pieces", ports, count, pieces)
		}
	}
}

// rulesOf returns the kernel's rules for a pod's ingress, from all the chains that it can reach.
func (r *rig) rulesOf(addr netip.Addr) string {
	table := r.list("table inet twill-policy")
	var follow func(rules string) string
	follow = func(rules string) string {
		return regexp.MustCompile(`jump [^\s,]+`).ReplaceAllStringFunc(rules, func(jump string) string {
			_, chain, _ := strings.Cut(table, "chain "+strings.TrimPrefix(jump, "jump ")+" {")
			chain, _, _ = strings.Cut(chain, "\t}")
			return follow(chain)
		})
	}
	_, pods, _ := strings.Cut(table, "map ingress-pods-v4 {")
	pods, _, _ = strings.Cut(pods, "}")
	return follow(regexp.MustCompile(regexp.QuoteMeta(addr.String()) + ` : (jump )?[^\s,]+`).FindString(pods))
}

// An agent that dies leaves the kernel as it was after its last step.
func TestEveryStepLeavesWholeRulesForTheNextAgent(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	tenant, bystander := r.addPod("tenant", 0), r.addPod("shop", 0)
	r.putPolicy("tenant", "p", "{ports: [{port: 9999}]}")
	r.settle()
	before := r.rulesOf(tenant)

	r.putPolicy("tenant", "p", times(2*pieceSize+1, `{ports: [{port: %d}]}`)...)
	for range 2 {
		if r.step(); r.rulesOf(tenant) != before || !strings.HasSuffix(r.rulesOf(bystander), ": accept") {
			t.Fatalf("between two steps, the pods have %q and %q", r.rulesOf(tenant), r.rulesOf(bystander))
		}
	}
	r.putPolicy("tenant", "p", "{ports: [{port: 9998}]}")
	r.Tables = r.newTables()
	r.step()
	if table := r.list("table inet twill-policy"); strings.Count(table, "dport ") != 1 || !strings.Contains(r.rulesOf(tenant), "dport 9998 ") {
		t.Errorf("the next agent's first step leaves:\n%s", table)
	}
}

func TestATenantCannotPutOffAnAdminRule(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	tenant := r.addPod("tenant", 0)
	r.putPolicy("tenant", "small", "{ports: [{port: 9998}]}")
	r.putPolicy("tenant", "large", "{ports: [{port: 9999}]}")
	r.settle()

	var deny v1beta1.ClusterNetworkPolicy
	r.must(yaml.UnmarshalStrict([]byte(`{tier: Admin, subject: {namespaces: {}}, ingress: [{action: Deny, from: [{namespaces: {}}]}]}`), &deny.Spec))
	r.putClusterPolicy("deny", &deny)
	for range 2 {
		r.putPolicy("tenant", "large", times(pieceSize+1, `{ports: [{port: %d}]}`)...)
		r.step()
		if rules := r.rulesOf(tenant); !strings.Contains(rules, "goto deny-ingress") || !strings.Contains(rules, "dport 9998 ") || strings.Count(rules, "accept") != 1 {
			t.Fatalf("while its large policy keeps changing, the pod has:\n%s", rules)
		}
	}
	r.settle()
	if rules := r.rulesOf(tenant); !strings.Contains(rules, "goto deny-ingress") || strings.Count(rules, "accept") != pieceSize+2 {
		t.Errorf("in the end the pod has:\n%s", rules)
	}
}

func TestTooManyMembersIsolateAPolicysPods(t *testing.T) {
	t.Parallel()
	for _, when := range []string{"at the start", "when pods come"} {
		r := newRig(t)
		r.maxMembers = 100
		tenant, shop := r.addPod("tenant", 0), r.addPod("shop", 0)
		r.putPolicy("tenant", "p", times(10, wideRule)...)
		r.putPolicy("shop", "p", times(1, wideRule)...)
		if when == "when pods come" {
			if r.settle(); len(r.plan.Faults()) > 0 {
				t.Fatalf("faults below the limit: %v", r.plan.Faults())
			}
		}
		for range 10 {
			r.addPod("crowd", 1)
		}
		r.settle()
		rules := r.list("chain inet twill-policy " + r.chainOf(tenant))
		if faults := r.plan.Faults(); len(faults) != 1 || faults["policy tenant/p"] == nil || strings.Contains(rules, "accept") || r.members() != 12 || !strings.Contains(r.chainOf(shop), "shop/p") {
			t.Errorf("%s: faults %v, %d members, and %s", when, faults, r.members(), rules)
		}
	}
}

func TestOnePolicyAmongManyRewritesFewChains(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.addPod("shop", 0)
	for i, rule := range times(600, `{ports: [{port: %d}]}`) {
		r.putPolicy("shop", fmt.Sprint("p-", i), rule)
	}
	r.settle()
	if jumps := strings.Count(r.list("table inet twill-policy"), "jump ingress/shop/p-"); jumps != 600 {
		t.Fatalf("%d of 600 policies are tried", jumps)
	}
	before := r.list("table inet twill-policy")
	r.putPolicy("shop", "p-300", "{}")
	r.settle()
	rewritten := 0
	for chain := range strings.SplitSeq(r.list("table inet twill-policy"), "\tchain ") {
		if name, _, _ := strings.Cut(chain, " "); !strings.Contains(before, name) {
			rewritten += strings.Count(chain, "jump ")
		}
	}
	if rewritten == 0 || rewritten > 400 {
		t.Errorf("%d of 1,200 jumps were written again", rewritten)
	}
}

func TestRandomPoliciesLoadAgainFromTheirListing(t *testing.T) {
	t.Parallel()
	r, random := newRig(t), reference.NewGenerator(1)
	random.Addresses = []netip.Addr{r.addPod("shop", 0), netip.MustParseAddr("2001:db8::1")}
	r.cluster.SetPodNetworks(subnet.Networks{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd00::/48")})
	for _, name := range times(30, "p-%d") {
		r.cluster.SetPolicy("shop", name, policy.DecodePolicy(r.object(random.Policy("shop", name))))
		r.putClusterPolicy(name, random.ClusterPolicy(name))
	}
	r.addPod("other", 0)
	r.settle()
	before := r.list("table inet twill-policy")
	for _, form := range []string{"@members-v6", "@named-ports-v4", "@blocks-v", "ct reply proto-src", "!= @members-v4", "ingress-baseline/", "return"} {
		if !strings.Contains(before, form) {
			t.Errorf("the random policies have no %q", form)
		}
	}
	r.ns.Sh(`rules=$(nft list table inet twill-policy) && nft flush ruleset && echo "$rules" | nft -f -`)
	if after := r.list("table inet twill-policy"); strings.Count(after, "\n") != strings.Count(before, "\n") {
		t.Errorf("the listing changed:\n%s", cmp.Diff(before, after))
	}
}
