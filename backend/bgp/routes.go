package bgp

import (
	"net/netip"
	"slices"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

// learnedMetric is above either family's default, which direct routes have.
// The kernel keys routes by destination and metric, so a learned route lies
// behind the direct one to the same peer, and never touches it.
const learnedMetric = 2048

// A routeTable turns routers' offers into the kernel's routes.
type routeTable struct {
	planned map[netip.Prefix]kernel.Route
	// source is the rib that it follows. Routes from the one before are stale,
	// and stay until source is complete or says otherwise.
	source *rib
	stale  map[netip.Prefix]struct{}
	// settled says that some rib with routers has been complete, and so that
	// what an earlier agent left in the kernel may go.
	settled bool
}

func newRouteTable() routeTable {
	return routeTable{planned: map[netip.Prefix]kernel.Route{}}
}

// update returns what changed since the last call. Replanned says that the
// node's links may have.
func (t *routeTable) update(source *rib, node model.Node, replanned bool) backend.Learned {
	if source != t.source {
		t.source, t.stale = source, map[netip.Prefix]struct{}{}
		for prefix := range t.planned {
			t.stale[prefix] = struct{}{}
		}
	}
	offers, complete := source.take(replanned)
	for prefix := range offers {
		delete(t.stale, prefix)
	}
	if complete {
		for prefix := range t.stale {
			offers[prefix] = offer{}
		}
		t.stale, t.settled = nil, t.settled || len(source.setup.routers) > 0
	}

	learned := backend.Learned{Incomplete: !t.settled && !complete}
	for prefix, best := range offers {
		old, had := t.planned[prefix]
		route, usable := best.route(prefix, node)
		if divertsLink(prefix, node.Segments, source.setup.networks) {
			route, usable = kernel.Route{}, false
		}
		if had && route != old {
			learned.Withdrawn = append(learned.Withdrawn, old)
			delete(t.planned, prefix)
		}
		if usable && route != old {
			learned.Added = append(learned.Added, route)
			t.planned[prefix] = route
		}
	}
	return learned
}

// divertsLink reports whether prefix is part of one of the node's links, as it
// can be where machines have a range inside the pod network.
func divertsLink(prefix netip.Prefix, links model.Segments, pods subnet.Networks) bool {
	return slices.ContainsFunc(links, func(link model.Segment) bool {
		return subnet.Covers(link.Range, prefix) && pods.Covers(link.Range) && !slices.Contains(pods, link.Range)
	})
}

// route returns the offer as a route. One whose next hop is on none of the
// node's links, as a reflector passes it on, is left to the default route.
func (o offer) route(prefix netip.Prefix, node model.Node) (route kernel.Route, usable bool) {
	neighbor := o.nextHop
	if neighbor.IsLinkLocalUnicast() {
		neighbor = o.router
	}
	link, onLink := node.LinkTo(neighbor)
	// The kernel takes an IPv6 next hop for IPv4, but not the reverse.
	if !onLink || prefix.Addr().Is6() && o.nextHop.Is4() {
		return route, false
	}
	return kernel.Route{Dst: prefix, Via: o.nextHop, Link: link, Metric: learnedMetric}, true
}
