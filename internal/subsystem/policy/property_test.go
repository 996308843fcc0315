package policy_test

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/reference"
)

var outsiders = []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}

var nodeAddresses = []netip.Addr{netip.MustParseAddr("192.0.2.11"), netip.MustParseAddr("2001:db8::12")}

// A scenario is a random world, which it keeps a model in step with.
type scenario struct {
	reference.World
	random *reference.Generator
	model  model
	made   int
}

func newScenario(t *testing.T, seed uint64) *scenario {
	s := &scenario{random: reference.NewGenerator(seed), model: newModel(t)}
	s.random.Addresses = slices.Concat(outsiders, nodeAddresses)
	for _, name := range []string{"x", "y"} {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: s.random.Labels()}}
		s.Namespaces = append(s.Namespaces, namespace)
		s.model.putNamespace(namespace)
	}
	for range 6 {
		s.addPod()
	}
	for range 3 {
		s.addPolicy()
	}
	for i, addr := range nodeAddresses {
		node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("node-", i), Labels: s.random.Labels()}}
		node.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeHostName, Address: node.Name}, {Type: corev1.NodeInternalIP, Address: addr.String()}}
		s.Nodes = append(s.Nodes, node)
		s.model.putNode(node)
	}
	for i := range seed % 3 * 2 {
		p := s.random.ClusterPolicy(fmt.Sprint("cluster-", i))
		s.ClusterPolicies = append(s.ClusterPolicies, p)
		s.model.putClusterPolicy(p)
	}
	return s
}

func (s *scenario) addPod() {
	s.made++
	pod := newPod(reference.Pick(s.random, s.Namespaces).Name, fmt.Sprint("pod-", s.made), s.random.IntN(2), s.made+1, s.random.Labels())
	pod.Spec.Containers[0].Ports = s.random.ContainerPorts()
	s.Pods = append(s.Pods, pod)
	s.random.Addresses = append(s.random.Addresses, addressesOf(pod)...)
	s.model.putPod(pod)
}

func (s *scenario) addPolicy() {
	s.made++
	p := s.random.Policy(reference.Pick(s.random, s.Namespaces).Name, fmt.Sprint("policy-", s.made))
	s.Policies = append(s.Policies, p)
	s.model.putPolicy(p)
}

func (s *scenario) change() {
	switch pod := reference.Pick(s.random, s.Pods); s.random.IntN(6) {
	case 0:
		pod.Labels, pod.Spec.Containers[0].Ports = s.random.Labels(), s.random.ContainerPorts()
		s.model.putPod(pod)
	case 1:
		namespace := reference.Pick(s.random, s.Namespaces)
		namespace.Labels = s.random.Labels()
		s.model.putNamespace(namespace)
	case 2:
		s.Pods = slices.DeleteFunc(s.Pods, func(p *corev1.Pod) bool { return p == pod })
		s.model.SetPod(pod.Namespace, pod.Name, nil)
		s.addPod()
	case 3:
		s.model.SetPolicy(s.Policies[0].Namespace, s.Policies[0].Name, nil)
		s.Policies = s.Policies[1:]
		s.addPolicy()
	case 4:
		node := reference.Pick(s.random, s.Nodes)
		node.Labels = s.random.Labels()
		s.model.putNode(node)
	case 5:
		// A pod's address is reused before its status says so, or given up at last.
		twin := reference.Pick(s.random, s.Pods).DeepCopy()
		twin.Name, twin.Labels, twin.Spec.NodeName = "twin", s.random.Labels(), "elsewhere"
		s.model.putPod(twin)
	}
}

func (s *scenario) compile(m model) *policy.Plan {
	var attachments []policy.Attachment
	for _, pod := range s.Pods {
		if pod.Spec.NodeName == "node-0" {
			attachments = append(attachments, attach(pod))
		}
	}
	return m.compile(attachments...)
}

func TestVerdictsAgreeWithTheReference(t *testing.T) {
	t.Parallel()
	protocols := map[corev1.Protocol]policy.Protocol{"TCP": policy.TCP, "UDP": policy.UDP, "SCTP": policy.SCTP, "ICMP": policy.ICMP}
	outcomes := map[bool]int{}
	for seed := range uint64(30) {
		s := newScenario(t, seed)
		s.compile(s.model)
		for _, from := range s.random.Addresses {
			for _, to := range s.random.Addresses {
				for name, protocol := range protocols {
					for _, port := range reference.Ports {
						if from.Is4() != to.Is4() {
							continue
						}
						want := s.Allows(reference.Probe{From: from, To: to, Protocol: name, Port: port})
						got := s.model.Explain(policy.Connection{Source: from, Destination: to, Protocol: protocol, Port: uint16(port)}, false)
						if outcomes[want]++; got.Allowed != want {
							t.Fatalf("seed %d: got %+v, but the reference says allowed=%t", seed, got, want)
						}
					}
				}
			}
		}
	}
	if outcomes[true] > 9*outcomes[false] || outcomes[false] > 9*outcomes[true] {
		t.Errorf("the random worlds are too one-sided to prove much: %v", outcomes)
	}
}

// Whatever the order and the size of the steps, the members that were reported
// must come to be those that asking the cluster about each address gives.
func TestMemberChangesAddUpToAFreshCount(t *testing.T) {
	t.Parallel()
	compared := 0
	for seed := range uint64(25) {
		s, reported := newScenario(t, seed), map[policy.Member]bool{}
		membership := policy.NewMembership(s.model.Cluster, func(member policy.Member, joined bool) {
			if reported[member] == joined {
				t.Fatalf("seed %d: %+v was reported twice with joined=%t", seed, member, joined)
			}
			if reported[member] = true; !joined {
				delete(reported, member)
			}
		})
		var selection *policy.Selection
		for round := range 20 {
			s.change()
			var groups []*policy.Group
			for direction, policies := range s.compile(s.model).Policies {
				for p := range policies {
					groups = append(groups, p.Groups(policy.Direction(direction))...)
				}
			}
			last := selection
			if selection = membership.Select(groups); last != nil {
				membership.Release(last)
			}
			for changes := 3; ; changes-- {
				budget := policy.Budget(1 + s.random.IntN(300))
				membership.Update(budget)
				if filled := selection.Fill(&budget); changes > 0 {
					s.change()
					s.compile(s.model)
				} else if filled && !membership.Pending() {
					break
				}
			}

			want := map[policy.Member]bool{}
			for _, group := range groups {
				for _, addr := range s.random.Addresses {
					if port, member := s.model.Contains(group, addr); member {
						want[policy.Member{Tag: membership.Tag(group), Addr: addr, Port: port}] = true
					}
				}
			}
			if compared += len(want); !maps.Equal(reported, want) || len(slices.Collect(membership.All)) != len(want) || selection.Members() != len(want) {
				t.Fatalf("seed %d, round %d: got %v, want %v", seed, round, reported, want)
			}
		}
	}
	if compared < 1000 {
		t.Errorf("only %d members were compared", compared)
	}
}
