package policy

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
)

// A PodSelector selects pods by their labels, and by those of their namespace.
type PodSelector struct {
	// Namespace, if not empty, is the only one that it selects.
	Namespace        string
	Namespaces, Pods Selector
}

// selectsNamespace reports whether pods of a namespace can match. One that is not
// known yet is nil, and no selector can be said to match it.
func (s *PodSelector) selectsNamespace(name string, namespace *Namespace) bool {
	switch {
	case s.Namespace != "":
		return s.Namespace == name
	case len(s.Namespaces) == 0:
		return true
	default:
		return namespace != nil && s.Namespaces.Matches(namespace.Labels)
	}
}

func (s *PodSelector) selects(pod *Pod, namespace *Namespace) bool {
	return s.Pods.Matches(pod.Labels) && s.selectsNamespace(pod.Namespace, namespace)
}

// A Group is a set of addresses that rules refer to: those of the pods or nodes
// that selectors match, or of the pods that have a port of some name.
type Group struct {
	// Port is zero unless the group stands for a named port.
	Port PortName

	// key is the same for groups with the same definition.
	key   groupKey
	pods  []PodSelector
	nodes []Selector
}

type groupKey [sha256.Size]byte

func newGroup(definition Group) *Group {
	definition.key = sha256.Sum256(fmt.Appendf(nil, "%q %q %q", definition.Port, definition.pods, definition.nodes))
	return &definition
}

// KnownPods has each address that belongs to just one pod, in a known namespace.
var KnownPods = newGroup(Group{})

// maxGroupsInRule bounds a rule's lookups. Up to it each selector is a group, which
// other rules can share. Past it they are one group together.
const maxGroupsInRule = 4

func podGroups(selectors []PodSelector) (groups []*Group) {
	if len(selectors) > maxGroupsInRule {
		return []*Group{newGroup(Group{pods: selectors})}
	}
	for selector := range slices.Chunk(selectors, 1) {
		groups = append(groups, newGroup(Group{pods: selector}))
	}
	return groups
}

func (g *Group) isPort() bool { return g.Port != PortName{} }

// selects reports whether a pod is a member, and with which port.
func (g *Group) selects(pod *Pod, namespace *Namespace) (port uint16, member bool) {
	if g.isPort() {
		return pod.port(g.Port)
	}
	return 0, slices.ContainsFunc(g.pods, func(s PodSelector) bool { return s.selects(pod, namespace) })
}

// contains reports whether an address is in a group, and with which port. All the
// pods that may own it must agree, so that none inherits from another.
func (c *Cluster) contains(group *Group, addr netip.Addr) (port uint16, member bool) {
	if len(group.nodes) > 0 {
		return 0, slices.ContainsFunc(c.nodesByAddress[addr], func(node *Node) bool {
			return slices.ContainsFunc(group.nodes, func(s Selector) bool { return s.Matches(node.Labels) })
		})
	}
	owners := c.Owners(addr)
	if group == KnownPods {
		return 0, len(owners) == 1 && c.namespaces[owners[0].Namespace] != nil
	}
	for i, pod := range owners {
		own, selected := group.selects(pod, c.namespaces[pod.Namespace])
		if !selected || i > 0 && own != port {
			return 0, false
		}
		port = own
	}
	return port, len(owners) > 0
}
