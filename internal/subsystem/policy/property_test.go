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

// A trial is a random world, which it keeps a model in step with.
type trial struct {
	reference.World
	dice  *reference.Dice
	model model
	made  int
}

func newTrial(t *testing.T, seed uint64) *trial {
	tr := &trial{dice: reference.NewDice(seed), model: newModel(t)}
	tr.dice.Addresses = slices.Clone(outsiders)
	for _, name := range []string{"x", "y"} {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: tr.dice.Labels()}}
		tr.Namespaces = append(tr.Namespaces, namespace)
		tr.model.putNamespace(namespace)
	}
	for range 6 {
		tr.addPod()
	}
	for range 3 {
		tr.addPolicy()
	}
	return tr
}

func (tr *trial) addPod() {
	tr.made++
	pod := newPod(reference.Pick(tr.dice, tr.Namespaces).Name, fmt.Sprint("pod-", tr.made), tr.dice.IntN(2), tr.made+1, tr.dice.Labels())
	pod.Spec.Containers[0].Ports = tr.dice.ContainerPorts()
	tr.Pods = append(tr.Pods, pod)
	tr.dice.Addresses = append(tr.dice.Addresses, addressesOf(pod)...)
	tr.model.putPod(pod)
}

func (tr *trial) addPolicy() {
	tr.made++
	p := tr.dice.Policy(reference.Pick(tr.dice, tr.Namespaces).Name, fmt.Sprint("policy-", tr.made))
	tr.Policies = append(tr.Policies, p)
	tr.model.putPolicy(p)
}

func (tr *trial) change() {
	switch pod := reference.Pick(tr.dice, tr.Pods); tr.dice.IntN(4) {
	case 0:
		pod.Labels, pod.Spec.Containers[0].Ports = tr.dice.Labels(), tr.dice.ContainerPorts()
		tr.model.putPod(pod)
	case 1:
		namespace := reference.Pick(tr.dice, tr.Namespaces)
		namespace.Labels = tr.dice.Labels()
		tr.model.putNamespace(namespace)
	case 2:
		tr.Pods = slices.DeleteFunc(tr.Pods, func(p *corev1.Pod) bool { return p == pod })
		tr.model.SetPod(pod.Namespace, pod.Name, nil)
		tr.addPod()
	case 3:
		tr.model.SetPolicy(tr.Policies[0].Namespace, tr.Policies[0].Name, nil)
		tr.Policies = tr.Policies[1:]
		tr.addPolicy()
	}
}

func (tr *trial) compile(m model) *policy.Plan {
	var attachments []policy.Attachment
	for _, pod := range tr.Pods {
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
		tr := newTrial(t, seed)
		tr.compile(tr.model)
		for _, from := range tr.dice.Addresses {
			for _, to := range tr.dice.Addresses {
				for name, protocol := range protocols {
					for _, port := range reference.Ports {
						if from.Is4() != to.Is4() {
							continue
						}
						want := tr.Allows(reference.Probe{From: from, To: to, Protocol: name, Port: port})
						got := tr.model.Explain(policy.Connection{Source: from, Destination: to, Protocol: protocol, Port: uint16(port)}, false)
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

func TestMovesAddUpToAFreshCount(t *testing.T) {
	t.Parallel()
	for seed := range uint64(25) {
		tr := newTrial(t, seed)
		var roster policy.Roster
		moved := map[string]policy.Members{}
		for step := range 20 {
			for range 1 + tr.dice.IntN(3) {
				tr.change()
			}
			plan := tr.compile(tr.model)
			maps.DeleteFunc(moved, func(key string, _ policy.Members) bool { return plan.Groups[key] == nil })
			roster.Update(tr.model.Cluster, plan.Groups, record(moved))

			fresh, want := newModel(t), map[string]policy.Members{}
			for _, namespace := range tr.Namespaces {
				fresh.putNamespace(namespace)
			}
			for _, pod := range tr.Pods {
				fresh.putPod(pod)
			}
			tr.compile(fresh)
			new(policy.Roster).Update(fresh.Cluster, plan.Groups, record(want))
			for key := range plan.Groups {
				if !maps.Equal(moved[key], want[key]) {
					t.Fatalf("seed %d, step %d: group %s has %v, want %v", seed, step, key, moved[key], want[key])
				}
			}
		}
	}
}

// record applies moves to groups.
func record(groups map[string]policy.Members) func(policy.Move) {
	return func(move policy.Move) {
		key := move.Group.Key
		if groups[key] == nil {
			groups[key] = policy.Members{}
		}
		if groups[key][move.Addr] = move.Port; !move.Joined {
			delete(groups[key], move.Addr)
		}
	}
}
