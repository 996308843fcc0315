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

// Dice make random objects. The same seed gives the same ones.
type Dice struct {
	*rand.Rand
	// Addresses are those around which ipBlocks are drawn.
	Addresses []netip.Addr
}

// NewDice returns dice for a seed.
func NewDice(seed uint64) *Dice { return &Dice{Rand: rand.New(rand.NewPCG(seed, 0))} }

// Pick returns one of the choices.
func Pick[T any](d *Dice, choices []T) T { return choices[d.IntN(len(choices))] }

func (d *Dice) oneIn(n int) bool { return d.IntN(n) == 0 }

// some returns up to most values.
func some[T any](d *Dice, most int, draw func() T) []T {
	var values []T
	for range d.IntN(most + 1) {
		values = append(values, draw())
	}
	return values
}

// Labels returns labels for a pod or a namespace.
func (d *Dice) Labels() map[string]string {
	labels := map[string]string{}
	for _, key := range labelKeys {
		if !d.oneIn(4) {
			labels[key] = Pick(d, labelValues)
		}
	}
	return labels
}

// ContainerPorts returns named ports for a pod.
func (d *Dice) ContainerPorts() []corev1.ContainerPort {
	var ports []corev1.ContainerPort
	for i, place := range d.Perm(len(Ports))[:len(portNames)] {
		if !d.oneIn(5) {
			ports = append(ports, corev1.ContainerPort{Name: portNames[i], ContainerPort: Ports[place], Protocol: d.protocol()})
		}
	}
	return ports
}

func (d *Dice) protocol() corev1.Protocol {
	if d.oneIn(2) {
		return corev1.ProtocolTCP
	}
	return Pick(d, Protocols)
}

// Policy returns a valid policy.
func (d *Dice) Policy(namespace, name string) *networkingv1.NetworkPolicy {
	const ingress, egress = networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress
	return &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: networkingv1.NetworkPolicySpec{
			PodSelector: *d.selector(),
			PolicyTypes: Pick(d, [][]networkingv1.PolicyType{nil, {ingress}, {egress}, {ingress, egress}}),
			Ingress: some(d, 3, func() networkingv1.NetworkPolicyIngressRule {
				return networkingv1.NetworkPolicyIngressRule{From: some(d, 3, d.peer), Ports: some(d, 3, d.port)}
			}),
			Egress: some(d, 3, func() networkingv1.NetworkPolicyEgressRule {
				return networkingv1.NetworkPolicyEgressRule{To: some(d, 3, d.peer), Ports: some(d, 3, d.port)}
			}),
		},
	}
}

func (d *Dice) selector() *metav1.LabelSelector {
	selector := &metav1.LabelSelector{MatchExpressions: some(d, 1, d.requirement)}
	if d.oneIn(3) {
		selector.MatchLabels = map[string]string{Pick(d, labelKeys): Pick(d, labelValues)}
	}
	return selector
}

func (d *Dice) requirement() metav1.LabelSelectorRequirement {
	requirement := metav1.LabelSelectorRequirement{Key: Pick(d, labelKeys)}
	if d.oneIn(2) {
		requirement.Operator = Pick(d, []metav1.LabelSelectorOperator{metav1.LabelSelectorOpExists, metav1.LabelSelectorOpDoesNotExist})
		return requirement
	}
	requirement.Operator = Pick(d, []metav1.LabelSelectorOperator{metav1.LabelSelectorOpIn, metav1.LabelSelectorOpNotIn})
	requirement.Values = labelValues[d.IntN(len(labelValues)):]
	return requirement
}

func (d *Dice) peer() networkingv1.NetworkPolicyPeer {
	switch d.IntN(4) {
	case 0:
		return networkingv1.NetworkPolicyPeer{PodSelector: d.selector()}
	case 1:
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: d.selector()}
	case 2:
		return networkingv1.NetworkPolicyPeer{NamespaceSelector: d.selector(), PodSelector: d.selector()}
	default:
		return networkingv1.NetworkPolicyPeer{IPBlock: d.block()}
	}
}

func (d *Dice) block() *networkingv1.IPBlock {
	around := func(addr netip.Addr, hostBits ...int) netip.Prefix {
		return netip.PrefixFrom(addr, addr.BitLen()-Pick(d, hostBits)).Masked()
	}
	addr := Pick(d, d.Addresses)
	cidr := around(addr, 0, 2, 8, 16, addr.BitLen())
	block := &networkingv1.IPBlock{CIDR: cidr.String()}
	for range d.IntN(5) {
		if except := around(Pick(d, d.Addresses), 0, 1, 8); except.Overlaps(cidr) && except.Bits() > cidr.Bits() {
			block.Except = append(block.Except, except.String())
		}
	}
	return block
}

func (d *Dice) port() networkingv1.NetworkPolicyPort {
	var port networkingv1.NetworkPolicyPort
	if !d.oneIn(4) {
		port.Protocol = new(d.protocol())
	}
	switch first := Pick(d, Ports); d.IntN(6) {
	case 0:
	case 1, 2:
		port.Port = new(intstr.FromString(Pick(d, portNames)))
	case 3:
		port.Port, port.EndPort = new(intstr.FromInt32(first)), new(first+d.Int32N(4))
	default:
		port.Port = new(intstr.FromInt32(first))
	}
	return port
}
