package status

import (
	"net/netip"
	"slices"

	"twill/internal/control"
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
