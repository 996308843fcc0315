package reference

import (
	"math/rand/v2"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// The vocabulary of random objects is small, so that they often meet.
var (
	Protocols = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP}
	Ports     = []int32{8080, 8081, 8083}

	portNames   = []string{"web", "admin"}
	labelKeys   = []string{"app", "tier"}
	labelValues = []string{"a", "b"}
)

// A Generator makes random objects. The same seed gives the same ones.
type Generator struct {
	*rand.Rand
	// Addresses are those around which ipBlocks are drawn.
	Addresses []netip.Addr
}

// NewGenerator returns a generator for a seed.
func NewGenerator(seed uint64) *Generator { return &Generator{Rand: rand.New(rand.NewPCG(seed, 0))} }

// Pick returns one of the choices.
func Pick[T any](g *Generator, choices []T) T { return choices[g.IntN(len(choices))] }

func (g *Generator) oneIn(n int) bool { return g.IntN(n) == 0 }

// some returns up to most values.
func some[T any](g *Generator, most int, draw func() T) []T {
	var values []T
	for range g.IntN(most + 1) {
		values = append(values, draw())
	}
	return values
}

// Labels returns labels for a pod or a namespace.
func (g *Generator) Labels() map[string]string {
	labels := map[string]string{}
	for _, key := range labelKeys {
		if !g.oneIn(4) {
			labels[key] = Pick(g, labelValues)
		}
	}
	return labels
}

// ContainerPorts returns named ports for a pod.
func (g *Generator) ContainerPorts() []corev1.ContainerPort {
	var ports []corev1.ContainerPort
	for i, place := range g.Perm(len(Ports))[:len(portNames)] {
		if !g.oneIn(5) {
			ports = append(ports, corev1.ContainerPort{Name: portNames[i], ContainerPort: Ports[place], Protocol: g.protocol()})
		}
	}
	return ports
}

func (g *Generator) protocol() corev1.Protocol {
	if g.oneIn(2) {
		return corev1.ProtocolTCP
	}
	return Pick(g, Protocols)
}

// Policy returns a valid policy.
func (g *Generator) Policy(namespace, name string) *networkingv1.NetworkPolicy {
	const ingress, egress = networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *g.selector(),
			PolicyTypes: Pick(g, [][]networkingv1.PolicyType{nil, {ingress}, {egress}, {ingress, egress}}),
			Ingress: some(g, 3, func() networkingv1.NetworkPolicyIngressRule {
				return networkingv1.NetworkPolicyIngressRule{From: g.peers(), Ports: some(g, 3, g.port)}
			}),
			Egress: some(g, 3, func() networkingv1.NetworkPolicyEgressRule {
				return networkingv1.NetworkPolicyEgressRule{To: g.peers(), Ports: some(g, 3, g.port)}
			}),
		},
	}
}

func (g *Generator) selector() *metav1.LabelSelector {
	selector := &metav1.LabelSelector{MatchExpressions: some(g, 1, g.requirement)}
	if g.oneIn(3) {
		selector.MatchLabels = map[string]string{Pick(g, labelKeys): Pick(g, labelValues)}
	}
	return selector
}

func (g *Generator) requirement() metav1.LabelSelectorRequirement {
	requirement := metav1.LabelSelectorRequirement{Key: Pick(g, labelKeys)}
	if g.oneIn(2) {
		requirement.Operator = Pick(g, []metav1.LabelSelectorOperator{metav1.LabelSelectorOpExists, metav1.LabelSelectorOpDoesNotExist})
		return requirement
	}
	requirement.Operator = Pick(g, []metav1.LabelSelectorOperator{metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn})
	requirement.Values = labelValues[g.IntN(len(labelValues)):]
	return requirement
}

// peers is mostly short, and now and then longer than a compiler may treat one by one.
func (g *Generator) peers() []networkingv1.NetworkPolicyPeer {
	return some(g, Pick(g, []int{3, 3, 3, 9}), g.peer)
}

func (g *Generator) peer() networkingv1.NetworkPolicyPeer {
	switch g.IntN(4) {
	case 0:
		return networkingv1.NetworkPolicyPeer{PodSelector: g.selector()}
	case 1:
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: g.selector()}
	case 2:
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: g.selector(), PodSelector: g.selector()}
	default:
		return networkingv1.NetworkPolicyPeer{IPBlock: g.block()}
	}
}

func (g *Generator) block() *networkingv1.IPBlock {
	around := func(addr netip.Addr, hostBits ...int) netip.Prefix {
		return netip.PrefixFrom(addr, addr.BitLen()-Pick(g, hostBits)).Masked()
	}
	addr := Pick(g, g.Addresses)
	cidr := around(addr, 0, 2, 8, 16, addr.BitLen())
	block := &networkingv1.IPBlock{CIDR: cidr.String()}
	for range g.IntN(5) {
		if except := around(Pick(g, g.Addresses), 0, 1, 8); except.Overlaps(cidr) && except.Bits() > cidr.Bits() {
			block.Except = append(block.Except, except.String())
		}
	}
	if cidr.Bits() == 0 && g.oneIn(2) {
		for n := range byte(40) {
			scattered := addr.AsSlice()
			scattered[1], scattered[2] = 2*n, 0
			except, _ := netip.AddrFromSlice(scattered)
			block.Except = append(block.Except, netip.PrefixFrom(except, 24).Masked().String())
		}
	}
	return block
}

func (g *Generator) port() networkingv1.NetworkPolicyPort {
	var port networkingv1.NetworkPolicyPort
	if !g.oneIn(4) {
		port.Protocol = new(g.protocol())
	}
	switch first := Pick(g, Ports); g.IntN(6) {
	case 0:
	case 1, 2:
		port.Port = new(intstr.FromString(Pick(g, portNames)))
	case 3:
		port.Port, port.EndPort = new(intstr.FromInt32(first)), new(first+g.Int32N(4))
	default:
		port.Port = new(intstr.FromInt32(first))
	}
	return port
}
