// Package policy says what NetworkPolicies mean: which of them select a pod,
// which addresses their peers stand for, and whether a connection is allowed.
// It touches neither the kernel nor the network. Package ruleset turns its
// Plan into nftables, and package enforcer keeps that installed.
package policy

import (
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
	// Workload is its controller, like Deployment/web, if it has one.
	Workload string
	Node     string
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

// A Node is what policies can see of one.
type Node struct {
	Labels    Labels
	Addresses []netip.Addr
}
