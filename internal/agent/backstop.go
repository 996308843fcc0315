package agent

import (
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/model"
)

// A backstop is an unreachable route that any other to the same range beats. It
// keeps traffic for pods off the default route while their own route is missing.
func backstop(dst netip.Prefix) kernel.Route {
	return kernel.Route{Dst: dst, Type: kernel.Unreachable, Metric: kernel.LastResort}
}

// ownBackstops lie under the node's subnets, and under each network that the
// backend routes whole.
func (a *Agent) ownBackstops(node model.Node, plan model.NodePlan) (routes []kernel.Route) {
	for _, network := range node.Networks {
		if plan.RoutesWhole(network) {
			routes = append(routes, backstop(network))
		}
	}
	for _, family := range node.Families() {
		// A metric of its own, since a peer's range may have the same destination for a moment.
		own := kernel.Route{Dst: node.Subnets[family], Type: kernel.Unreachable, Metric: kernel.LastResort - 1}
		if a.options.Blackhole {
			own.Type = kernel.Blackhole
		}
		routes = append(routes, own)
	}
	return routes
}

// peerBackstops lie under the peers' subnets, and under nothing else: the rest
// of a pod network may be the site's.
type peerBackstops struct {
	subnets model.PeerSubnets
	// wanted says that the plan in force has them.
	wanted bool
}

// peerMetric differs from that of a network's backstop, which a range may equal.
const peerMetric = kernel.LastResort + 1

// sync also brings pass.PeerSubnets up to date.
func (b *peerBackstops) sync(k *kernel.Kernel, pass *model.Pass) {
	entries := func(ranges []netip.Prefix) (e kernel.Entries) {
		for _, dst := range ranges {
			e.Routes = append(e.Routes, kernel.Route{Dst: dst, Type: kernel.Unreachable, Metric: peerMetric})
		}
		return e
	}
	// They would win over a route for the whole network, which has a backstop of its own.
	none := pass.Plan.RoutedElsewhere || slices.ContainsFunc(pass.Node.Networks, pass.Plan.RoutesWhole)
	if b.wanted && none {
		k.Withdraw(entries(b.subnets.Ranges()))
	}
	b.subnets.Follow(pass.Changed)
	pass.PeerSubnets = &b.subnets
	switch {
	case none:
	case b.wanted:
		k.Withdraw(entries(b.subnets.Removed))
		k.Want(entries(b.subnets.Added))
	default:
		k.Want(entries(b.subnets.Ranges()))
	}
	b.wanted = !none
}
