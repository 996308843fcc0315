// Package policy_test tries NetworkPolicies with real packets.
package policy_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"twill/internal/control"
	"twill/internal/lab"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy/enforcer"
)

func TestMain(m *testing.M) { lab.Main(m) }

// Pods' roles, and policies about them.
var (
	asDB      = lab.PodOptions{Labels: map[string]string{"role": "db"}}
	asTrusted = lab.PodOptions{Labels: map[string]string{"role": "trusted"}}
	asJailed  = lab.PodOptions{Labels: map[string]string{"role": "jailed"}}
)

const (
	onlyTrustedReachDB = `{podSelector: {matchLabels: {role: db}}, ingress: [{from: [{podSelector: {matchLabels: {role: trusted}}}]}]}`
	jailedReachNothing = `{podSelector: {matchLabels: {role: jailed}}, policyTypes: [Egress]}`
)

// A site is a cluster whose hosts note the probes that reach them.
type site struct {
	*lab.Cluster
	t     *testing.T
	nodes []*lab.Node
	// nftables is each node's, so that drops can be counted with no agent.
	nftables []*nft.Conn
	arrivals arrivals
	// hasClusterPolicies says that their definition is installed.
	hasClusterPolicies bool
}

func newSite(t *testing.T, nodes int, options lab.Options) *site {
	t.Helper()
	options.Flags = append([]string{"--network-policy=enforce"}, options.Flags...)
	s := &site{Cluster: lab.New(t, options), t: t}
	s.nodes = s.AddNodes(nodes)
	s.listen(s.Outside)
	for _, node := range s.nodes {
		s.watch(node.Host)
	}
	return s
}

// watch notes the probes that a node receives, and counts those that it drops.
func (s *site) watch(node *lab.Host) {
	s.listen(node)
	node.Must(func() error {
		conn, err := nft.Open()
		if err == nil {
			s.nftables = append(s.nftables, conn)
			s.t.Cleanup(func() { _ = conn.Close() })
		}
		return err
	})
}

func (s *site) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *site) addPod(node int, options ...lab.PodOptions) *lab.Pod {
	s.t.Helper()
	pod := s.nodes[node].AddPod(options...)
	s.listen(pod.Host)
	return pod
}

// startPod runs only the plugin, as when the pod's status has yet to be posted.
func (s *site) startPod(node int, options lab.PodOptions) *lab.Pod {
	s.t.Helper()
	options.Unlisted = true
	return s.addPod(node, options)
}

// rewind makes a node's next pod take the lowest free address.
func (s *site) rewind(node int) { s.nodes[node].Sh("rm /var/lib/cni/networks/cbr0/last_reserved_ip.*") }

func (s *site) putPolicy(name, spec string) {
	s.t.Helper()
	policy := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: metav1.NamespaceDefault, Name: name}}
	s.must(yaml.UnmarshalStrict([]byte(spec), &policy.Spec))
	s.put(policy)
}

func (s *site) put(policy *networkingv1.NetworkPolicy) {
	s.t.Helper()
	policies := s.Kube.NetworkingV1().NetworkPolicies(policy.Namespace)
	_, err := policies.Create(s.t.Context(), policy, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		_, err = policies.Update(s.t.Context(), policy, metav1.UpdateOptions{})
	}
	s.must(err)
}

func (s *site) deletePolicy(name string) {
	s.t.Helper()
	s.must(s.Kube.NetworkingV1().NetworkPolicies(metav1.NamespaceDefault).Delete(s.t.Context(), name, metav1.DeleteOptions{}))
}

func (s *site) setRole(pod *lab.Pod, role string) {
	s.t.Helper()
	patch := fmt.Appendf(nil, `{"metadata": {"labels": {"role": %q}}}`, role)
	_, err := s.Kube.CoreV1().Pods(pod.Options.Namespace).Patch(s.t.Context(), pod.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	s.must(err)
}

// status asks the agent from this process. Tests ask often, and the command is
// slow to start under the race detector.
func status(node *lab.Node) (status enforcer.Status, err error) {
	client := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(context.Context, string, string) (conn net.Conn, err error) {
			err = node.Do(func() (err error) {
				conn, err = net.Dial("unix", control.SocketPath())
				return err
			})
			return conn, err
		},
	}}
	answer, err := client.Post("http://agent"+string(enforcer.StatusEndpoint), "application/json", strings.NewReader("{}"))
	if err != nil {
		return status, err
	}
	defer answer.Body.Close()
	err = json.NewDecoder(answer.Body).Decode(&status)
	return status, err
}

func (s *site) waitState(want enforcer.State, nodes ...*lab.Node) {
	s.t.Helper()
	for _, node := range nodes {
		lab.Eventually(s.t, func() error {
			got, err := status(node)
			if err == nil && got.State != want {
				err = fmt.Errorf("policy on %s is %s, not %s", node, got.State, want)
			}
			return err
		})
	}
}

// waitPod waits until the agent lists a pod's address, and its entry passes a check.
func (s *site) waitPod(pod *lab.Pod, check func(enforcer.PodStatus) bool) {
	s.t.Helper()
	lab.Eventually(s.t, func() error {
		got, err := status(pod.Node)
		if err == nil && !slices.ContainsFunc(got.Pods, func(p enforcer.PodStatus) bool { return slices.Contains(p.Addresses, pod.IPs[0]) && check(p) }) {
			err = fmt.Errorf("%s is not as wanted in %+v", pod, got)
		}
		return err
	})
}

// hasRules reports whether policy has left anything in a node's kernel.
func hasRules(node *lab.Node) bool {
	found := node.Sh("nft list tables; ip -d link show type bridge; ls /sys/fs/bpf; tc filter show dev cni0 ingress || true")
	return strings.Contains(found, "twill-policy") || strings.Contains(found, "no_linklocal_learn 1")
}

func (s *site) waitUnready(node *lab.Node, why string) {
	s.t.Helper()
	lab.Eventually(s.t, func() error {
		if text, err := node.Get(lab.HealthURL + "/readyz"); err == nil || !strings.Contains(text, why) {
			return fmt.Errorf("readiness is %q, want %q", text, why)
		}
		return nil
	})
}

func reach(from *lab.Host, to netip.AddrPort) {
	for _, protocol := range lab.Protocols {
		from.WaitDial(protocol, to)
	}
}
