package policy

import (
	"iter"
	"maps"
	"net/netip"
	"slices"

	"twill/subnet"
)

// A Cluster is all that a node knows of policies and what they select.
// It is not safe for concurrent use.
type Cluster struct {
	namespaces map[string]*Namespace
	// policies has the ClusterNetworkPolicies under the empty name.
	policies byNamespace[Policy]
	pods     byNamespace[Pod]
	// podsByAddress holds the pods whose status lists an address. There are several
	// when an address is reused before its last pod's status says so.
	podsByAddress map[netip.Addr][]*Pod

	nodes          map[string]*Node
	nodesByAddress map[netip.Addr][]*Node

	// The node's own plan, not the API, says which pods own its addresses.
	subnets [2]netip.Prefix
	local   map[netip.Addr][]*Pod
	// podNetworks holds those whose addresses are all pods' or gateways'.
	podNetworks subnet.Networks
	answers     func(pod netip.Addr) iter.Seq[Answer]

	// What changed since the last Membership.Update.
	dirtyAddresses, dirtyLocal addressSet
	dirtyNamespaces            map[string]bool
}

// NewCluster returns an empty cluster.
func NewCluster() *Cluster {
	return &Cluster{
		namespaces: map[string]*Namespace{}, policies: byNamespace[Policy]{},
		pods: byNamespace[Pod]{}, podsByAddress: map[netip.Addr][]*Pod{},
		nodes: map[string]*Node{}, nodesByAddress: map[netip.Addr][]*Node{},
	}
}

// byNamespace holds objects by namespace, then by name.
type byNamespace[T any] map[string]map[string]*T

func (b byNamespace[T]) set(namespace, name string, value *T) {
	switch objects := b[namespace]; {
	case value == nil:
		if delete(objects, name); len(objects) == 0 {
			delete(b, namespace)
		}
	case objects == nil:
		b[namespace] = map[string]*T{name: value}
	default:
		objects[name] = value
	}
}

// SetPolicy records a policy; nil removes it.
func (c *Cluster) SetPolicy(namespace, name string, policy *Policy) {
	c.policies.set(namespace, name, policy)
}

// Policies counts the policies.
func (c *Cluster) Policies() int {
	count := 0
	for _, policies := range c.policies {
		count += len(policies)
	}
	return count
}

// ClusterPolicies returns the ClusterNetworkPolicies, in no order.
func (c *Cluster) ClusterPolicies() []*Policy { return slices.Collect(maps.Values(c.policies[""])) }

// SetNamespace records a namespace; nil removes it.
func (c *Cluster) SetNamespace(name string, namespace *Namespace) {
	if c.dirtyNamespaces == nil {
		c.dirtyNamespaces = map[string]bool{}
	}
	c.dirtyNamespaces[name] = true
	if c.namespaces[name] = namespace; namespace == nil {
		delete(c.namespaces, name)
	}
}

// SetPod records a pod, and returns the one that it replaces; nil removes it.
func (c *Cluster) SetPod(namespace, name string, pod *Pod) (old *Pod) {
	if old = c.pods[namespace][name]; old != nil {
		c.dirtyAddresses.add(old.Addresses...)
		unlist(c.podsByAddress, old, old.Addresses)
	}
	if c.pods.set(namespace, name, pod); pod != nil {
		c.dirtyAddresses.add(pod.Addresses...)
		list(c.podsByAddress, pod, pod.Addresses)
	}
	return old
}

// SetNode records a node; nil removes it.
func (c *Cluster) SetNode(name string, node *Node) {
	if old := c.nodes[name]; old != nil {
		c.dirtyAddresses.add(old.Addresses...)
		unlist(c.nodesByAddress, old, old.Addresses)
	}
	if delete(c.nodes, name); node != nil {
		c.nodes[name] = node
		c.dirtyAddresses.add(node.Addresses...)
		list(c.nodesByAddress, node, node.Addresses)
	}
}

// ClearNodes removes every node.
func (c *Cluster) ClearNodes() {
	for name := range c.nodes {
		c.SetNode(name, nil)
	}
}

func list[T any](byAddress map[netip.Addr][]*T, owner *T, addresses []netip.Addr) {
	for _, addr := range addresses {
		byAddress[addr] = append(byAddress[addr], owner)
	}
}

func unlist[T any](byAddress map[netip.Addr][]*T, owner *T, addresses []netip.Addr) {
	for _, addr := range addresses {
		if byAddress[addr] = slices.DeleteFunc(byAddress[addr], func(other *T) bool { return other == owner }); len(byAddress[addr]) == 0 {
			delete(byAddress, addr)
		}
	}
}

// Isolate replaces a policy with one that allows nothing, until the policy next changes.
func (c *Cluster) Isolate(policy *Policy, fault string) {
	if c.policies[policy.Namespace][policy.Name] == policy {
		c.SetPolicy(policy.Namespace, policy.Name, policy.isolating(fault))
	}
}

// SetPodNetworks says which ranges hold only pods, and the first two addresses of each node's subnet.
func (c *Cluster) SetPodNetworks(networks subnet.Networks) { c.podNetworks = networks }

// Dirty reports whether anything changed that Membership.Update has not applied.
func (c *Cluster) Dirty() bool {
	return len(c.dirtyAddresses)+len(c.dirtyLocal)+len(c.dirtyNamespaces) > 0
}

// PodsWithAddress returns the pods whose status lists an address.
func (c *Cluster) PodsWithAddress(addr netip.Addr) []*Pod { return c.podsByAddress[addr] }

// SetLocal records which pods own the node's addresses, as a plan says.
func (c *Cluster) SetLocal(plan *Plan) {
	local := map[netip.Addr][]*Pod{}
	for _, endpoint := range plan.Endpoints {
		for _, addr := range endpoint.Addresses {
			if endpoint.Identified != nil {
				local[addr] = []*Pod{endpoint.Identified}
			}
		}
	}
	for _, owners := range []map[netip.Addr][]*Pod{local, c.local} {
		for addr := range owners {
			if !slices.Equal(local[addr], c.local[addr]) {
				c.dirtyLocal.add(addr)
			}
		}
	}
	if plan.Subnets != c.subnets {
		for addr := range c.podsByAddress {
			c.dirtyAddresses.add(addr)
		}
	}
	c.subnets, c.local = plan.Subnets, local
}

// IsLocal reports whether an address is in the node's own subnet.
func (c *Cluster) IsLocal(addr netip.Addr) bool {
	return c.subnets[subnet.FamilyOf(addr)].Contains(addr)
}

// Owners returns the pods that an address may belong to. A terminating pod
// that shares it with a live one has given it up.
func (c *Cluster) Owners(addr netip.Addr) []*Pod {
	if c.IsLocal(addr) {
		return c.local[addr]
	}
	listing := c.podsByAddress[addr]
	if len(listing) > 1 {
		if live := slices.DeleteFunc(slices.Clone(listing), func(p *Pod) bool { return p.Terminating }); len(live) > 0 {
			return live
		}
	}
	return listing
}
