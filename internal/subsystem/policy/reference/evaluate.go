// Package reference is the reference evaluator for tests: a plain reading of the
// two policy APIs' documentation, on the APIs' own types, and random
// clusters to try it on. It shares no code with package policy.
package reference

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// A World is a cluster's objects.
type World struct {
	Namespaces      []*corev1.Namespace
	Pods            []*corev1.Pod
	Nodes           []*corev1.Node
	Policies        []*networkingv1.NetworkPolicy
	ClusterPolicies []*v1beta1.ClusterNetworkPolicy
}

// A Probe is a connection between two addresses. It never comes from the destination's own node.
type Probe struct {
	From, To netip.Addr
	Protocol corev1.Protocol
	Port     int32
}

// Allows reports whether the source's egress and the destination's ingress both allow a probe.
func (w *World) Allows(probe Probe) bool {
	return probe.From == probe.To ||
		w.sideAllows(networkingv1.PolicyTypeEgress, probe.From, probe.To, probe) &&
			w.sideAllows(networkingv1.PolicyTypeIngress, probe.To, probe.From, probe)
}

func (w *World) sideAllows(side networkingv1.PolicyType, own, other netip.Addr, probe Probe) bool {
	pod := w.podAt(own)
	if pod == nil {
		return true
	}
	if action := w.tierAction(v1beta1.AdminTier, side, pod, other, probe); action != pass {
		return action == accept
	}
	isolated := false
	for _, policy := range w.Policies {
		if policy.Namespace != pod.Namespace || !selects(&policy.Spec.PodSelector, pod.Labels) || !hasType(policy, side) {
			continue
		}
		isolated = true
		rules := policy.Spec.Ingress
		if side == networkingv1.PolicyTypeEgress {
			rules = nil
			for _, rule := range policy.Spec.Egress {
				rules = append(rules, networkingv1.NetworkPolicyIngressRule{From: rule.To, Ports: rule.Ports})
			}
		}
		for _, rule := range rules {
			peerMatches := len(rule.From) == 0 || slices.ContainsFunc(rule.From, func(peer networkingv1.NetworkPolicyPeer) bool {
				return w.peerMatches(policy.Namespace, peer, other)
			})
			portMatches := len(rule.Ports) == 0 || slices.ContainsFunc(rule.Ports, func(port networkingv1.NetworkPolicyPort) bool {
				return w.portMatches(port, probe)
			})
			if peerMatches && portMatches {
				return true
			}
		}
	}
	return !isolated && w.tierAction(v1beta1.BaselineTier, side, pod, other, probe) != deny
}

func hasType(policy *networkingv1.NetworkPolicy, side networkingv1.PolicyType) bool {
	if len(policy.Spec.PolicyTypes) == 0 {
		return side == networkingv1.PolicyTypeIngress || len(policy.Spec.Egress) > 0
	}
	return slices.Contains(policy.Spec.PolicyTypes, side)
}

func (w *World) peerMatches(policyNamespace string, peer networkingv1.NetworkPolicyPeer, addr netip.Addr) bool {
	if block := peer.IPBlock; block != nil {
		holds := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(addr) }
		return holds(block.CIDR) && !slices.ContainsFunc(block.Except, holds)
	}
	pod := w.podAt(addr)
	if pod == nil || peer.PodSelector != nil && !selects(peer.PodSelector, pod.Labels) {
		return false
	}
	if peer.NamespaceSelector == nil {
		return pod.Namespace == policyNamespace
	}
	return w.selectsNamespace(peer.NamespaceSelector, pod.Namespace)
}

func (w *World) selectsNamespace(selector *metav1.LabelSelector, name string) bool {
	return slices.ContainsFunc(w.Namespaces, func(namespace *corev1.Namespace) bool {
		return namespace.Name == name && selects(selector, namespace.Labels)
	})
}

func (w *World) portMatches(port networkingv1.NetworkPolicyPort, probe Probe) bool {
	protocol := corev1.ProtocolTCP
	if port.Protocol != nil {
		protocol = *port.Protocol
	}
	switch {
	case protocol != probe.Protocol:
		return false
	case port.Port == nil:
		return true
	case port.Port.Type == intstr.String:
		return w.hasNamedPort(port.Port.StrVal, probe)
	case port.EndPort != nil:
		return port.Port.IntVal <= probe.Port && probe.Port <= *port.EndPort
	default:
		return port.Port.IntVal == probe.Port
	}
}

func (w *World) hasNamedPort(name string, probe Probe) bool {
	pod := w.podAt(probe.To)
	return pod != nil && slices.ContainsFunc(pod.Spec.Containers, func(container corev1.Container) bool {
		return slices.Contains(container.Ports, corev1.ContainerPort{Name: name, Protocol: probe.Protocol, ContainerPort: probe.Port})
	})
}

func (w *World) podAt(addr netip.Addr) *corev1.Pod {
	want := corev1.PodIP{IP: addr.String()}
	for _, pod := range w.Pods {
		if slices.Contains(pod.Status.PodIPs, want) {
			return pod
		}
	}
	return nil
}

func selects(selector *metav1.LabelSelector, set map[string]string) bool {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	return err == nil && parsed.Matches(labels.Set(set))
}
