package policy

import (
	"net/netip"
	"slices"

	"twill/subnet"
)

// A Cluster is all that a node knows of policies and what they select.
// It is not safe for concurrent use.
type Cluster struct {
	namespaces map[string]*Namespace
	policies   byNamespace[Policy]
	pods       byNamespace[Pod]
	// podsByAddress holds the pods whose status lists an address. There are several
	// when an address is reused before its last pod's status says so.
	podsByAddress map[netip.Addr][]*Pod

	// The node's own plan, not the API, says which pods own its addresses.
	subnets [2]netip.Prefix
	local   map[netip.Addr][]*Pod

	// What changed since the last Membership.Update. Each namespace has its old value.
	dirtyAddresses  map[netip.Addr]struct{}
	dirtyNamespaces map[string]*Namespace
}

// NewCluster returns an empty cluster.
func NewCluster() *Cluster {
	return &Cluster{
		namespaces:      map[string]*Namespace{},
		policies:        byNamespace[Policy]{},
		pods:            byNamespace[Pod]{},
		podsByAddress:   map[netip.Addr][]*Pod{},
		dirtyAddresses:  map[netip.Addr]struct{}{},
		dirtyNamespaces: map[string]*Namespace{},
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

// SetNamespace records a namespace; nil removes it.
func (c *Cluster) SetNamespace(name string, namespace *Namespace) {
	if _, dirty := c.dirtyNamespaces[name]; !dirty {
		c.dirtyNamespaces[name] = c.namespaces[name]
	}
	if c.namespaces[name] = namespace; namespace == nil {
		delete(c.namespaces, name)
	}
}

// SetPod records a pod, and returns the one that it replaces; nil removes it.
func (c *Cluster) SetPod(namespace, name string, pod *Pod) (old *Pod) {
	if old = c.pods[namespace][name]; old != nil {
		for _, addr := range old.Addresses {
			c.dirtyAddresses[addr] = struct{}{}
			c.podsByAddress[addr] = slices.DeleteFunc(c.podsByAddress[addr], func(p *Pod) bool { return p == old })
			if len(c.podsByAddress[addr]) == 0 {
				delete(c.podsByAddress, addr)
			}
		}
	}
	c.pods.set(namespace, name, pod)
	if pod != nil {
		for _, addr := range pod.Addresses {
			c.dirtyAddresses[addr] = struct{}{}
			c.podsByAddress[addr] = append(c.podsByAddress[addr], pod)
		}
	}
	return old
}

// Dirty reports whether anything changed since the last Membership.Update.
func (c *Cluster) Dirty() bool { return len(c.dirtyAddresses)+len(c.dirtyNamespaces) > 0 }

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
				c.dirtyAddresses[addr] = struct{}{}
			}
		}
	}
	if plan.Subnets != c.subnets {
		for addr := range c.podsByAddress {
			c.dirtyAddresses[addr] = struct{}{}
		}
	}
	c.subnets, c.local = plan.Subnets, local
}

// IsLocal reports whether an address is in the node's own subnet.
func (c *Cluster) IsLocal(addr netip.Addr) bool {
	return c.subnets[subnet.FamilyOf(addr)].Contains(addr)
}

// owners returns the pods that an address may belong to. A terminating pod
// that shares it with a live one has given it up.
func (c *Cluster) owners(addr netip.Addr) []*Pod {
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

// membership reports whether an address with these owners is in a group, and
// with which port. They must all agree, so that none inherits from another.
func (c *Cluster) membership(group *Group, owners []*Pod) (port uint16, member bool) {
	for i, pod := range owners {
		own, selected := group.selectsPod(pod)
		if !selected || i > 0 && own != port || !group.selectsNamespace(pod.Namespace, c.namespaces[pod.Namespace]) {
			return 0, false
		}
		port = own
	}
	return port, len(owners) > 0
}
