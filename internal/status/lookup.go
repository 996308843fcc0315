package status

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"

	"twill/internal/control"
	"twill/internal/linux/kernel"
	"twill/internal/lookup"
)

// LookupEndpoint has the agent look up pods and Services, with its own rights.
var LookupEndpoint = control.Endpoint[lookup.Query, lookup.Plan]("/lookup")

// Locate returns the node that holds an address, as far as the status knows,
// and whether the address is in the pod network.
func (s Status) Locate(addr netip.Addr) (node string, isPod bool) {
	if slices.ContainsFunc(s.Subnets, func(own Subnet) bool { return own.Range.Contains(addr) }) ||
		slices.ContainsFunc(s.Underlay, func(u Underlay) bool { return u.Address == addr || u.Public == addr }) {
		node = s.Node
	} else if i := slices.IndexFunc(s.Peers, func(p Peer) bool { return p.Subnet.Contains(addr) || p.Address == addr }); i >= 0 {
		node = s.Peers[i].Name
	}
	return node, s.Networks.Contains(addr)
}

// Sources is plan.Sources with what this node knows. The status must have its Peers.
func (s Status) Sources(plan lookup.Plan, target lookup.Target) (atEntry, atTarget []netip.Addr) {
	return plan.Sources(target, s.Networks.Contains(target.Addr), s.sourceOf)
}

// sourceOf returns the address from which a node sends to another, or none. A
// peer is taken to use a tunnel if this node uses one to reach it.
func (s Status) sourceOf(node string, to netip.Addr) netip.Addr {
	if node == s.Node {
		if routes, err := netlink.RouteGet(to.AsSlice()); err == nil {
			return kernel.Addr(routes[0].Src)
		}
	}
	i := slices.IndexFunc(s.Peers, func(p Peer) bool { return p.Name == node && p.Subnet.Addr().Is4() == to.Is4() })
	if i < 0 {
		return netip.Addr{}
	}
	peer := s.Peers[i]
	if routes, err := netlink.RouteGet(peer.Subnet.Addr().AsSlice()); err == nil && s.Networks.Contains(to) && s.Networks.Contains(kernel.Addr(routes[0].Src)) {
		return peer.Subnet.Addr() // Its tunnel device holds it.
	}
	if peer.Address.Is4() != to.Is4() {
		return netip.Addr{}
	}
	return peer.Address
}
