// Package policy says what NetworkPolicies mean: which of them select a pod,
// which addresses their peers stand for, and whether a connection is allowed.
// It touches neither the kernel nor the network. Package ruleset turns its
// Plan into nftables, and package enforcer keeps that installed.
package policy

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A Direction is one side of a pod. It indexes two-element arrays.
type Direction uint8

// The directions.
const (
	Ingress Direction = iota
	Egress
)

// Directions lists every Direction, to range over.
var Directions = [...]Direction{Ingress, Egress}

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// A Protocol is an IP protocol number.
type Protocol uint8

// The protocols that a policy can name, and ICMP, which stands for the rest.
const (
	TCP  Protocol = unix.IPPROTO_TCP
	UDP  Protocol = unix.IPPROTO_UDP
	SCTP Protocol = unix.IPPROTO_SCTP
	ICMP Protocol = unix.IPPROTO_ICMP
)

var protocolNames = map[Protocol]string{TCP: "TCP", UDP: "UDP", SCTP: "SCTP", ICMP: "ICMP"}

func (p Protocol) String() string { return protocolNames[p] }

// parseProtocol reads a protocol's name in any letter case. As in the API, no name means TCP.
func parseProtocol(text string) (Protocol, bool) {
	for protocol, name := range protocolNames {
		if strings.EqualFold(text, name) {
			return protocol, true
		}
	}
	return TCP, text == ""
}

// A Namespace is what policies can see of one. Like Pod and Policy, it never changes.
type Namespace struct{ Labels Labels }

// A PodID names a pod. Without a UID, it stands for any pod of that name.
type PodID struct{ Namespace, Name, UID string }

func (id PodID) String() string { return id.Namespace + "/" + id.Name }

// A Pod is what policies can see of a pod that has a network of its own and has not ended.
type Pod struct {
	PodID
	// StaticUID is the UID by which kubelet knows a static pod.
	StaticUID string
	Labels    Labels
	Node      string
	// NodeAddresses and Addresses are as the pod's status has them.
	NodeAddresses, Addresses []netip.Addr
	Ports                    []NamedPort
	Terminating              bool
}

// Is reports whether an ID names this pod.
func (p *Pod) Is(id PodID) bool {
	return p.Namespace == id.Namespace && p.Name == id.Name && (id.UID == "" || id.UID == p.UID || id.UID == p.StaticUID)
}

// A PortName is how a policy refers to a container's port.
type PortName struct {
	Name     string
	Protocol Protocol
}

// A NamedPort is a container's port.
type NamedPort struct {
	PortName
	Number uint16
}

func (p *Pod) port(name PortName) (number uint16, found bool) {
	i := slices.IndexFunc(p.Ports, func(port NamedPort) bool { return port.PortName == name })
	if i < 0 {
		return 0, false
	}
	return p.Ports[i].Number, true
}

// A Policy is a NetworkPolicy.
type Policy struct {
	Namespace, Name string
	Pods            Selector
	// Isolates holds policyTypes, and Rules the rules, by Direction.
	Isolates [2]bool
	Rules    [2][]Rule
}

func (p *Policy) String() string { return p.Namespace + "/" + p.Name }

// A Rule allows the connections that match one of its peers and one of its ports.
type Rule struct {
	AnyPeer bool
	Peers   []Group
	// Blocks holds what remains of every ipBlock after its exceptions.
	Blocks []netip.Prefix

	AnyPort    bool
	Ports      []PortRange
	NamedPorts []Group
}

// A PortRange includes both its ends.
type PortRange struct {
	Protocol    Protocol
	First, Last uint16
}

// A Group is a set of pods that rules refer to: those that a peer selects, or
// those that have a port of some name.
type Group struct {
	// Key is the same for groups with the same definition.
	Key string
	// Port is zero in a peer's group.
	Port PortName

	// namespace is the only one that the group selects, if it isn't empty.
	namespace        string
	namespaces, pods Selector
}

func peerGroup(namespace string, namespaces, pods Selector) Group {
	key := fmt.Sprintf("%s %q %q", namespace, namespaces, pods)
	return Group{Key: key, namespace: namespace, namespaces: namespaces, pods: pods}
}

func portGroup(port PortName) Group {
	return Group{Key: fmt.Sprintf("%s/%s", port.Name, port.Protocol), Port: port}
}

// IsPort reports whether the group stands for a named port.
func (g *Group) IsPort() bool { return g.Port != PortName{} }

// selectsNamespace reports whether pods of a namespace can be members. A namespace that
// is not known yet is nil, and no selector can be said to match it.
func (g *Group) selectsNamespace(name string, namespace *Namespace) bool {
	switch {
	case g.namespace != "":
		return g.namespace == name
	case len(g.namespaces) == 0:
		return true
	default:
		return namespace != nil && g.namespaces.Matches(namespace.Labels)
	}
}

// selectsPod reports whether a pod of a selected namespace is a member, and with which port.
func (g *Group) selectsPod(pod *Pod) (port uint16, member bool) {
	if g.IsPort() {
		return pod.port(g.Port)
	}
	return 0, g.pods.Matches(pod.Labels)
}
