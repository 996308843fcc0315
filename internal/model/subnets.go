package model

import (
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/prefixset"
)

// RoutesWhole reports whether one route takes a whole pod network, to a device
// that finds the peer by itself.
func (p NodePlan) RoutesWhole(network netip.Prefix) bool {
	return slices.ContainsFunc(p.Routes, func(r kernel.Route) bool { return r.Dst == network })
}

// FollowSubnets applies the pass's changes to a set of some peers' subnets.
func (p *Pass) FollowSubnets(set *prefixset.Set, includes func(*Peer) bool) {
	// Departures come first, because a subnet may move from one lease to another.
	for _, change := range p.Changed {
		if change.Old != nil {
			set.Remove(change.Old.Lease.Endpoints[change.Family].Subnet)
		}
	}
	for _, change := range p.Changed {
		if change.New != nil && includes(change.New) {
			set.Add(change.New.Lease.Endpoints[change.Family].Subnet)
		}
	}
}
