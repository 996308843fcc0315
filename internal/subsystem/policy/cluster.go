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
	// claims holds the pods whose status lists an address. There are several
	// when an address is reused before its last pod's status says so.
	claims map[netip.Addr][]*Pod

	// The node's own plan, not the API, says who holds its addresses.
	subnets [2]netip.Prefix
	local   map[netip.Addr][]*Pod

	// What a Roster has yet to catch up with. A namespace is kept as it was.
	touchedAddresses  map[netip.Addr]struct{}
	touchedNamespaces map[string]*Namespace
}

// NewCluster returns an empty cluster.
func NewCluster() *Cluster {
	return &Cluster{
		namespaces:        map[string]*Namespace{},
		policies:          byNamespace[Policy]{},
		pods:              byNamespace[Pod]{},
		claims:            map[netip.Addr][]*Pod{},
		touchedAddresses:  map[netip.Addr]struct{}{},
		touchedNamespaces: map[string]*Namespace{},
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
	if _, touched := c.touchedNamespaces[name]; !touched {
		c.touchedNamespaces[name] = c.namespaces[name]
	}
	if c.namespaces[name] = namespace; namespace == nil {
		delete(c.namespaces, name)
	}
}

// SetPod records a pod, and returns the one that it replaces; nil removes it.
func (c *Cluster) SetPod(namespace, name string, pod *Pod) (old *Pod) {
	if old = c.pods[namespace][name]; old != nil {
		for _, addr := range old.Addresses {
			c.touchedAddresses[addr] = struct{}{}
			c.claims[addr] = slices.DeleteFunc(c.claims[addr], func(p *Pod) bool { return p == old })
			if len(c.claims[addr]) == 0 {
				delete(c.claims, addr)
			}
		}
	}
	c.pods.set(namespace, name, pod)
	if pod != nil {
		for _, addr := range pod.Addresses {
			c.touchedAddresses[addr] = struct{}{}
			c.claims[addr] = append(c.claims[addr], pod)
		}
	}
	return old
}

// Touched reports whether a Roster has anything to catch up with.
func (c *Cluster) Touched() bool { return len(c.touchedAddresses)+len(c.touchedNamespaces) > 0 }

// Claimants returns the pods whose status lists an address.
func (c *Cluster) Claimants(addr netip.Addr) []*Pod { return c.claims[addr] }

// Adopt takes a plan's word for who holds the node's own addresses.
func (c *Cluster) Adopt(plan *Plan) {
	local := map[netip.Addr][]*Pod{}
	for _, endpoint := range plan.Endpoints {
		for _, addr := range endpoint.Addresses {
			if endpoint.Judged != nil {
				local[addr] = []*Pod{endpoint.Judged}
			}
		}
	}
	for _, holders := range []map[netip.Addr][]*Pod{local, c.local} {
		for addr := range holders {
			if !slices.Equal(local[addr], c.local[addr]) {
				c.touchedAddresses[addr] = struct{}{}
			}
		}
	}
	if plan.Subnets != c.subnets {
		for addr := range c.claims {
			c.touchedAddresses[addr] = struct{}{}
		}
	}
	c.subnets, c.local = plan.Subnets, local
}

// IsLocal reports whether an address is in the node's own subnet.
func (c *Cluster) IsLocal(addr netip.Addr) bool {
	return c.subnets[subnet.FamilyOf(addr)].Contains(addr)
}

// holders returns the pods that an address may belong to. A terminating pod
// that shares it with a live one has given it up.
func (c *Cluster) holders(addr netip.Addr) []*Pod {
	if c.IsLocal(addr) {
		return c.local[addr]
	}
	claimants := c.claims[addr]
	if len(claimants) > 1 {
		if live := slices.DeleteFunc(slices.Clone(claimants), func(p *Pod) bool { return p.Terminating }); len(live) > 0 {
			return live
		}
	}
	return claimants
}

// membership reports whether an address with these holders is in a group, and
// with which port. They must all agree, so that none inherits from another.
func (c *Cluster) membership(group *Group, holders []*Pod) (port uint16, member bool) {
	for i, pod := range holders {
		own, admitted := group.admits(pod)
		if !admitted || i > 0 && own != port || !group.drawsOn(pod.Namespace, c.namespaces[pod.Namespace]) {
			return 0, false
		}
		port = own
	}
	return port, len(holders) > 0
}
