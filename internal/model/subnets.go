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

// PeerSubnets holds the peers' subnets, merged into a few ranges.
type PeerSubnets struct {
	set prefixset.Set
	// Added and Removed are the ranges that came and went with this pass.
	Added, Removed []netip.Prefix
}

// Follow takes in a pass's changes. It must see every pass.
func (s *PeerSubnets) Follow(changes []PeerChange) {
	// Departures come first, because a subnet may move from one lease to another.
	for _, change := range changes {
		if change.Old != nil {
			s.set.Remove(change.Old.Lease.Endpoints[change.Family].Subnet)
		}
	}
	for _, change := range changes {
		if change.New != nil {
			s.set.Add(change.New.Lease.Endpoints[change.Family].Subnet)
		}
	}
	s.Added, s.Removed = s.set.Take()
}

// Ranges returns the ranges, in order.
func (s *PeerSubnets) Ranges() []netip.Prefix { return slices.Collect(s.set.Ranges()) }
