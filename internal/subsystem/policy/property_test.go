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

// A scenario is a random world, which it keeps a model in step with.
type scenario struct {
	reference.World
	random *reference.Generator
	model  model
	made   int
}

func newScenario(t *testing.T, seed uint64) *scenario {
	s := &scenario{random: reference.NewGenerator(seed), model: newModel(t)}
	s.random.Addresses = slices.Clone(outsiders)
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
	switch pod := reference.Pick(s.random, s.Pods); s.random.IntN(4) {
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

func TestMemberChangesAddUpToAFreshCount(t *testing.T) {
	t.Parallel()
	for seed := range uint64(25) {
		s := newScenario(t, seed)
		var membership policy.Membership
		moved := map[string]policy.Members{}
		for step := range 20 {
			for range 1 + s.random.IntN(3) {
				s.change()
			}
			plan := s.compile(s.model)
			maps.DeleteFunc(moved, func(key string, _ policy.Members) bool { return plan.Groups[key] == nil })
			membership.Update(s.model.Cluster, plan.Groups, record(moved))

			fresh, want := newModel(t), map[string]policy.Members{}
			for _, namespace := range s.Namespaces {
				fresh.putNamespace(namespace)
			}
			for _, pod := range s.Pods {
				fresh.putPod(pod)
			}
			s.compile(fresh)
			new(policy.Membership).Update(fresh.Cluster, plan.Groups, record(want))
			for key := range plan.Groups {
				if !maps.Equal(moved[key], want[key]) {
					t.Fatalf("seed %d, step %d: group %s has %v, want %v", seed, step, key, moved[key], want[key])
				}
			}
		}
	}
}

// record applies moves to groups.
func record(groups map[string]policy.Members) func(policy.MemberChange) {
	return func(move policy.MemberChange) {
		key := move.Group.Key
		if groups[key] == nil {
			groups[key] = policy.Members{}
		}
		if groups[key][move.Addr] = move.Port; !move.Joined {
			delete(groups[key], move.Addr)
		}
	}
}
