package policy

import (
	"math"
	"net/netip"
	"unique"

	netutils "k8s.io/utils/net"

	"twill/internal/kubeapi"
)

// Field numbers, from the generated.proto files of k8s.io/api and apimachinery.
const (
	metaDeletionTimestamp = 9

	selectorLabels, selectorExpressions                      = 1, 2
	requirementKey, requirementOperator, requirementValues   = 1, 2, 3
	specPodSelector, specIngress, specEgress, specPolicyType = 1, 2, 3, 4
	rulePorts, rulePeers                                     = 1, 2
	peerPods, peerNamespaces, peerBlock                      = 1, 2, 3
	blockCIDR, blockExcept                                   = 1, 2
	portProtocol, portValue, portEnd                         = 1, 2, 3
	valueNumber, valueName                                   = 2, 3

	podContainers, podNodeName, podHostNetwork, podInitContainers = 2, 10, 11, 20
	containerPorts, containerRestartPolicy                        = 6, 24
	namedPortName, namedPortNumber, namedPortProtocol             = 1, 3, 4
	statusPhase, statusPodIPs, statusHostIPs, statusIP            = 1, 12, 16, 1
)

const staticPodAnnotation = "kubernetes.io/config.mirror"

// DecodeNamespace reads a Namespace.
func DecodeNamespace(object kubeapi.Object) *Namespace {
	return &Namespace{Labels: decodeLabels(object)}
}

// DecodePod reads a Pod. It returns nil for one that policies don't see: it
// shares its node's network, or has ended and given up its addresses.
func DecodePod(object kubeapi.Object) *Pod {
	spec, status := object.Spec(), object.Status()
	if spec.Int(podHostNetwork) != 0 || status.Is(statusPhase, "Succeeded") || status.Is(statusPhase, "Failed") {
		return nil
	}
	pod := &Pod{
		PodID:         PodID{Namespace: object.Namespace(), Name: object.Name(), UID: object.UID()},
		Labels:        decodeLabels(object),
		Node:          intern(spec.Get(podNodeName)),
		NodeAddresses: decodeAddresses(status, statusHostIPs),
		Addresses:     decodeAddresses(status, statusPodIPs),
		Terminating:   object.Meta().Get(metaDeletionTimestamp) != nil,
	}
	for key, value := range object.Annotations() {
		if string(key) == staticPodAnnotation {
			pod.StaticUID = string(value)
		}
	}
	for container := range spec.All(podContainers) {
		pod.Ports = appendNamedPorts(pod.Ports, container)
	}
	for container := range spec.All(podInitContainers) {
		if sidecar := container.Is(containerRestartPolicy, "Always"); sidecar {
			pod.Ports = appendNamedPorts(pod.Ports, container)
		}
	}
	return pod
}

// intern returns one copy of text that many objects repeat.
func intern(text kubeapi.Message) string { return unique.Make(string(text)).Value() }

// decodeLabels keeps the server's order, which is sorted.
func decodeLabels(object kubeapi.Object) Labels {
	var labels Labels
	for key, value := range object.Labels() {
		labels = append(labels, Label{intern(key), intern(value)})
	}
	return labels
}

func decodeAddresses(status kubeapi.Message, field int) []netip.Addr {
	var addresses []netip.Addr
	for entry := range status.All(field) {
		if addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(entry.Text(statusIP))); ok {
			addresses = append(addresses, addr.Unmap())
		}
	}
	return addresses
}

func appendNamedPorts(ports []NamedPort, container kubeapi.Message) []NamedPort {
	for port := range container.All(containerPorts) {
		name := intern(port.Get(namedPortName))
		if protocol, known := parseProtocol(port.Text(namedPortProtocol)); known && name != "" {
			ports = append(ports, NamedPort{PortName{name, protocol}, uint16(port.Int(namedPortNumber))})
		}
	}
	return ports
}

// DecodePolicy reads a NetworkPolicy. A peer or port of a kind that a later
// Kubernetes adds matches nothing, so it never widens a rule.
func DecodePolicy(object kubeapi.Object) *Policy {
	spec := object.Spec()
	policy := &Policy{Namespace: object.Namespace(), Name: object.Name(), Pods: decodeSelector(spec.Get(specPodSelector))}
	for direction, field := range [...]int{Ingress: specIngress, Egress: specEgress} {
		for rule := range spec.All(field) {
			policy.Rules[direction] = append(policy.Rules[direction], decodeRule(policy.Namespace, rule))
		}
	}
	if spec.Get(specPolicyType) == nil {
		policy.Isolates = [2]bool{Ingress: true, Egress: len(policy.Rules[Egress]) > 0}
	}
	for policyType := range spec.All(specPolicyType) {
		switch string(policyType) {
		case "Ingress":
			policy.Isolates[Ingress] = true
		case "Egress":
			policy.Isolates[Egress] = true
		}
	}
	return policy
}

func decodeSelector(message kubeapi.Message) Selector {
	var selector Selector
	for key, value := range message.Map(selectorLabels) {
		selector = append(selector, Requirement{Key: intern(key), Operator: "In", Values: []string{intern(value)}})
	}
	for expression := range message.All(selectorExpressions) {
		requirement := Requirement{Key: expression.Text(requirementKey), Operator: expression.Text(requirementOperator)}
		for value := range expression.All(requirementValues) {
			requirement.Values = append(requirement.Values, string(value))
		}
		selector = append(selector, requirement)
	}
	return selector
}

func decodeRule(namespace string, message kubeapi.Message) Rule {
	rule := Rule{AnyPeer: true, AnyPort: true}
	for peer := range message.All(rulePeers) {
		rule.AnyPeer = false
		switch pods, namespaces, block := peer.Get(peerPods), peer.Get(peerNamespaces), peer.Get(peerBlock); {
		case block != nil:
			rule.Blocks = append(rule.Blocks, decodeBlock(block)...)
		case namespaces != nil:
			rule.Peers = append(rule.Peers, peerGroup("", decodeSelector(namespaces), decodeSelector(pods)))
		case pods != nil:
			rule.Peers = append(rule.Peers, peerGroup(namespace, nil, decodeSelector(pods)))
		}
	}
	for port := range message.All(rulePorts) {
		rule.AnyPort = false
		protocol, known := parseProtocol(port.Text(portProtocol))
		switch value := port.Get(portValue); {
		case !known:
		case value == nil:
			rule.Ports = append(rule.Ports, PortRange{protocol, 0, math.MaxUint16})
		case value.Text(valueName) != "":
			rule.NamedPorts = append(rule.NamedPorts, portGroup(PortName{value.Text(valueName), protocol}))
		default:
			first := uint16(value.Int(valueNumber))
			rule.Ports = append(rule.Ports, PortRange{protocol, first, max(first, uint16(port.Int(portEnd)))})
		}
	}
	return rule
}

func decodeBlock(message kubeapi.Message) []netip.Prefix {
	block, valid := parseCIDR(message.Text(blockCIDR))
	if !valid {
		return nil
	}
	var exceptions []netip.Prefix
	for text := range message.All(blockExcept) {
		exception, valid := parseCIDR(string(text))
		if !valid {
			return nil
		}
		exceptions = append(exceptions, exception)
	}
	return subtract(block, exceptions)
}

// parseCIDR reads a range as the API server does, which lets leading zeros,
// host bits and IPv4-mapped addresses through.
func parseCIDR(text string) (netip.Prefix, bool) {
	_, network, err := netutils.ParseCIDRSloppy(text)
	if err != nil {
		return netip.Prefix{}, false
	}
	prefix, err := netip.ParsePrefix(network.String())
	return prefix, err == nil
}

// subtract returns the prefixes that cover block but none of the exceptions.
func subtract(block netip.Prefix, exceptions []netip.Prefix) []netip.Prefix {
	var inside []netip.Prefix
	for _, exception := range exceptions {
		if !exception.Overlaps(block) {
			continue
		}
		if exception.Bits() <= block.Bits() {
			return nil
		}
		inside = append(inside, exception)
	}
	if len(inside) == 0 {
		return []netip.Prefix{block}
	}
	bits, upper := block.Bits(), block.Addr().AsSlice()
	upper[bits/8] |= 0x80 >> (bits % 8)
	middle, _ := netip.AddrFromSlice(upper)
	return append(subtract(netip.PrefixFrom(block.Addr(), bits+1), inside), subtract(netip.PrefixFrom(middle, bits+1), inside)...)
}
