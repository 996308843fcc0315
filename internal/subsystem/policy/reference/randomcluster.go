package reference

import (
	"net/netip"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// ClusterPolicy returns a valid ClusterNetworkPolicy.
func (g *Generator) ClusterPolicy(name string) *v1beta1.ClusterNetworkPolicy {
	return &v1beta1.ClusterNetworkPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: v1beta1.GroupVersion.String(), Kind: "ClusterNetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: v1beta1.ClusterNetworkPolicySpec{
			Tier:     Pick(g, []v1beta1.Tier{v1beta1.AdminTier, v1beta1.BaselineTier}),
			Priority: g.Int32N(3),
			Subject:  v1beta1.ClusterNetworkPolicySubject(g.podPeer()),
			Ingress: some(g, 3, func() v1beta1.ClusterNetworkPolicyIngressRule {
				return v1beta1.ClusterNetworkPolicyIngressRule{Action: g.action(), From: append(some(g, 2, g.podPeer), g.podPeer()), Protocols: g.clusterProtocols(true)}
			}),
			Egress: some(g, 3, func() v1beta1.ClusterNetworkPolicyEgressRule {
				onlyPods := g.oneIn(2)
				peer := func() v1beta1.ClusterNetworkPolicyEgressPeer { return g.egressPeer(onlyPods) }
				return v1beta1.ClusterNetworkPolicyEgressRule{Action: g.action(), To: append(some(g, 2, peer), peer()), Protocols: g.clusterProtocols(onlyPods)}
			}),
		},
	}
}

func (g *Generator) action() v1beta1.ClusterNetworkPolicyRuleAction {
	return Pick(g, []v1beta1.ClusterNetworkPolicyRuleAction{accept, deny, pass})
}

func (g *Generator) podPeer() v1beta1.ClusterNetworkPolicyIngressPeer {
	if g.oneIn(2) {
		return v1beta1.ClusterNetworkPolicyIngressPeer{Namespaces: g.selector()}
	}
	return v1beta1.ClusterNetworkPolicyIngressPeer{Pods: &v1beta1.NamespacedPod{NamespaceSelector: *g.selector(), PodSelector: *g.selector()}}
}

func (g *Generator) egressPeer(onlyPods bool) v1beta1.ClusterNetworkPolicyEgressPeer {
	switch kind := g.IntN(3); {
	case onlyPods || kind == 0:
		peer := g.podPeer()
		return v1beta1.ClusterNetworkPolicyEgressPeer{Namespaces: peer.Namespaces, Pods: peer.Pods}
	case kind == 1:
		return v1beta1.ClusterNetworkPolicyEgressPeer{Nodes: g.selector()}
	default:
		addr := Pick(g, g.Addresses)
		network := netip.PrefixFrom(addr, addr.BitLen()-Pick(g, []int{0, 2, 8, addr.BitLen()})).Masked()
		return v1beta1.ClusterNetworkPolicyEgressPeer{Networks: []v1beta1.CIDR{v1beta1.CIDR(network.String())}}
	}
}

// clusterProtocols uses names only where the API allows them: with peers that are pods.
func (g *Generator) clusterProtocols(named bool) []v1beta1.ClusterNetworkPolicyProtocol {
	return some(g, 3, func() (protocol v1beta1.ClusterNetworkPolicyProtocol) {
		port := &v1beta1.Port{Number: Pick(g, Ports)}
		if g.oneIn(3) {
			port = &v1beta1.Port{Range: &v1beta1.PortRange{Start: port.Number, End: port.Number + 1 + g.Int32N(3)}}
		}
		switch kind := g.IntN(4); {
		case kind == 0 && named:
			protocol.DestinationNamedPort = Pick(g, portNames)
		case kind == 1:
			protocol.UDP = &v1beta1.ClusterNetworkPolicyProtocolUDP{DestinationPort: port}
		case kind == 2:
			protocol.SCTP = &v1beta1.ClusterNetworkPolicyProtocolSCTP{DestinationPort: port}
		default:
			protocol.TCP = &v1beta1.ClusterNetworkPolicyProtocolTCP{DestinationPort: port}
		}
		return protocol
	})
}
