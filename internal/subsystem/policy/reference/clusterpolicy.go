package reference

import (
	"cmp"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

const (
	accept = v1beta1.ClusterNetworkPolicyRuleActionAccept
	deny   = v1beta1.ClusterNetworkPolicyRuleActionDeny
	pass   = v1beta1.ClusterNetworkPolicyRuleActionPass
)

// tierAction returns the action of the first rule of a tier that matches, or Pass.
// The API leaves the order of equal priorities open; here it is that of the names.
func (w *World) tierAction(tier v1beta1.Tier, side networkingv1.PolicyType, pod *corev1.Pod, other netip.Addr, probe Probe) v1beta1.ClusterNetworkPolicyRuleAction {
	for _, policy := range slices.SortedFunc(slices.Values(w.ClusterPolicies), func(a, b *v1beta1.ClusterNetworkPolicy) int {
		return cmp.Or(cmp.Compare(a.Spec.Priority, b.Spec.Priority), cmp.Compare(a.Name, b.Name))
	}) {
		if policy.Spec.Tier != tier || !w.selectsPod(policy.Spec.Subject.Namespaces, policy.Spec.Subject.Pods, pod) {
			continue
		}
		for _, rule := range rulesOf(policy, side) {
			peerMatches := slices.ContainsFunc(rule.To, func(peer v1beta1.ClusterNetworkPolicyEgressPeer) bool { return w.clusterPeerMatches(peer, other) })
			protocolMatches := len(rule.Protocols) == 0 || slices.ContainsFunc(rule.Protocols, func(protocol v1beta1.ClusterNetworkPolicyProtocol) bool {
				return w.protocolMatches(protocol, probe)
			})
			if peerMatches && protocolMatches {
				return rule.Action
			}
		}
	}
	return pass
}

// rulesOf writes ingress rules as egress rules, which can say all that they can.
func rulesOf(policy *v1beta1.ClusterNetworkPolicy, side networkingv1.PolicyType) (rules []v1beta1.ClusterNetworkPolicyEgressRule) {
	if side == networkingv1.PolicyTypeEgress {
		return policy.Spec.Egress
	}
	for _, rule := range policy.Spec.Ingress {
		var peers []v1beta1.ClusterNetworkPolicyEgressPeer
		for _, peer := range rule.From {
			peers = append(peers, v1beta1.ClusterNetworkPolicyEgressPeer{Namespaces: peer.Namespaces, Pods: peer.Pods})
		}
		rules = append(rules, v1beta1.ClusterNetworkPolicyEgressRule{Action: rule.Action, To: peers, Protocols: rule.Protocols})
	}
	return rules
}

func (w *World) selectsPod(namespaces *metav1.LabelSelector, pods *v1beta1.NamespacedPod, pod *corev1.Pod) bool {
	if pods != nil {
		return selects(&pods.PodSelector, pod.Labels) && w.selectsNamespace(&pods.NamespaceSelector, pod.Namespace)
	}
	return w.selectsNamespace(namespaces, pod.Namespace)
}

func (w *World) clusterPeerMatches(peer v1beta1.ClusterNetworkPolicyEgressPeer, addr netip.Addr) bool {
	switch {
	case peer.Networks != nil:
		return slices.ContainsFunc(peer.Networks, func(cidr v1beta1.CIDR) bool { return netip.MustParsePrefix(string(cidr)).Contains(addr) })
	case peer.Nodes != nil:
		return slices.ContainsFunc(w.Nodes, func(node *corev1.Node) bool {
			return selects(peer.Nodes, node.Labels) &&
				slices.ContainsFunc(node.Status.Addresses, func(own corev1.NodeAddress) bool { return own.Address == addr.String() })
		})
	default:
		pod := w.podAt(addr)
		return pod != nil && w.selectsPod(peer.Namespaces, peer.Pods, pod)
	}
}

func (w *World) protocolMatches(protocol v1beta1.ClusterNetworkPolicyProtocol, probe Probe) bool {
	holds := func(name corev1.Protocol, port *v1beta1.Port) bool {
		return name == probe.Protocol && (port.Number == probe.Port || port.Range != nil && port.Range.Start <= probe.Port && probe.Port <= port.Range.End)
	}
	switch {
	case protocol.TCP != nil:
		return holds(corev1.ProtocolTCP, protocol.TCP.DestinationPort)
	case protocol.UDP != nil:
		return holds(corev1.ProtocolUDP, protocol.UDP.DestinationPort)
	case protocol.SCTP != nil:
		return holds(corev1.ProtocolSCTP, protocol.SCTP.DestinationPort)
	default:
		return w.hasNamedPort(protocol.DestinationNamedPort, probe)
	}
}
