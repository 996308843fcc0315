package policy

import (
	"fmt"
	"math"
	"net/netip"
	"unique"

	"go4.org/netipx"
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

	nodeAddresses, nodeAddress = 5, 2
)

const staticPodAnnotation = "kubernetes.io/config.mirror"

// DecodeNamespace reads a Namespace.
func DecodeNamespace(object kubeapi.Object) *Namespace {
	return &Namespace{Labels: decodeLabels(object)}
}

// DecodeNode reads a Node. Of its addresses it keeps those that are not names.
func DecodeNode(object kubeapi.Object) *Node {
	return &Node{Labels: decodeLabels(object), Addresses: decodeAddresses(object.Status(), nodeAddresses, nodeAddress)}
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
		NodeAddresses: decodeAddresses(status, statusHostIPs, statusIP),
		Addresses:     decodeAddresses(status, statusPodIPs, statusIP),
		Terminating:   object.Meta().Get(metaDeletionTimestamp) != nil,
	}
	pod.Workload = decodeWorkload(object, pod.Labels)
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

func decodeAddresses(status kubeapi.Message, list, field int) []netip.Addr {
	var addresses []netip.Addr
	for entry := range status.All(list) {
		if addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(entry.Text(field))); ok {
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
	policy := &Policy{Namespace: object.Namespace(), Name: object.Name()}
	policy.Subject = PodSelector{Namespace: policy.Namespace, Pods: decodeSelector(spec.Get(specPodSelector))}
	if spec.Get(specPolicyType) == nil {
		policy.Applies = [2]bool{Ingress: true, Egress: spec.Get(specEgress) != nil}
	}
	for policyType := range spec.All(specPolicyType) {
		switch string(policyType) {
		case "Ingress":
			policy.Applies[Ingress] = true
		case "Egress":
			policy.Applies[Egress] = true
		}
	}
	if entries := countEntries(spec); entries > MaxEntries {
		return policy.isolating(fmt.Sprintf("has %d rules, peers, ports and exceptions, and the limit is %d: make it smaller, or split it", entries, MaxEntries))
	}
	for direction, field := range ruleFields {
		for rule := range spec.All(field) {
			policy.Rules[direction] = append(policy.Rules[direction], decodeRule(policy.Namespace, rule))
		}
	}
	return policy
}

var ruleFields = [...]int{Ingress: specIngress, Egress: specEgress}

// countEntries measures a policy. A peer counts once for each label value or exception in it.
func countEntries(spec kubeapi.Message) (entries int) {
	for _, field := range ruleFields {
		for rule := range spec.All(field) {
			entries += 1 + count(rule, rulePorts)
			for peer := range rule.All(rulePeers) {
				entries += max(1, countValues(peer.Get(peerPods))+countValues(peer.Get(peerNamespaces))) + count(peer.Get(peerBlock), blockExcept)
			}
		}
	}
	return entries
}

func countValues(selector kubeapi.Message) int {
	values := count(selector, selectorLabels)
	for expression := range selector.All(selectorExpressions) {
		values += max(1, count(expression, requirementValues))
	}
	return values
}

func count(message kubeapi.Message, field int) (n int) {
	for range message.All(field) {
		n++
	}
	return n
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
	var selectors []PodSelector
	var blocks netipx.IPSetBuilder
	for peer := range message.All(rulePeers) {
		rule.AnyPeer = false
		switch pods, namespaces, block := peer.Get(peerPods), peer.Get(peerNamespaces), peer.Get(peerBlock); {
		case block != nil:
			blocks.AddSet(decodeBlock(block))
		case namespaces != nil:
			selectors = append(selectors, PodSelector{Namespaces: decodeSelector(namespaces), Pods: decodeSelector(pods)})
		case pods != nil:
			selectors = append(selectors, PodSelector{Namespace: namespace, Pods: decodeSelector(pods)})
		}
	}
	rule.Peers, rule.Blocks = podGroups(selectors), *finish(&blocks)
	for port := range message.All(rulePorts) {
		rule.AnyPort = false
		protocol, known := parseProtocol(port.Text(portProtocol))
		switch value := port.Get(portValue); {
		case !known:
		case value == nil:
			rule.Ports = append(rule.Ports, PortRange{protocol, 0, math.MaxUint16})
		case value.Text(valueName) != "":
			rule.NamedPorts = append(rule.NamedPorts, newGroup(Group{Port: PortName{value.Text(valueName), protocol}}))
		default:
			first := uint16(value.Int(valueNumber))
			rule.Ports = append(rule.Ports, PortRange{protocol, first, max(first, uint16(port.Int(portEnd)))})
		}
	}
	return rule
}

func decodeBlock(message kubeapi.Message) *netipx.IPSet {
	block, valid := parseCIDR(message.Text(blockCIDR))
	if !valid {
		return nil
	}
	var addresses netipx.IPSetBuilder
	addresses.AddPrefix(block)
	for text := range message.All(blockExcept) {
		exception, valid := parseCIDR(string(text))
		if !valid {
			return nil
		}
		addresses.RemovePrefix(exception)
	}
	return finish(&addresses)
}

func finish(builder *netipx.IPSetBuilder) *netipx.IPSet {
	set, _ := builder.IPSet() // It fails only on a prefix that is not valid.
	return set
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
