// Package absentpods refuses what pods send to a part of the pod network that no
// known node holds, which would otherwise leave by the default route. It does so only
// while that could be a leak: with an encrypted backend, or until the peers are listed.
// An unreachable route would also stop the node's own traffic, and replies, to
// machines of the site that have an address there.
package absentpods

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

const (
	chain = "absent-pods"
	// The parts of the pod network that have a route out of the node: peers', and others'.
	peersSet  = "peer-subnets"
	routedSet = "routed"
)

var reject = nft.Raw("reject with icmpx host-unreachable", &expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_HOST_UNREACH})

type absentPods struct {
	subsystem.Base
	table *firewall.Table

	plan  plan
	peers *model.PeerSubnets
	// machines holds the peers whose own address is in a pod network.
	machines map[model.PeerKey]netip.Addr
	// host is the reading that the plan is from, or nil if a new plan is due.
	host   *kernel.Host
	listed bool
}

// A plan is all that the rules depend on, besides the peers' subnets.
type plan struct {
	subnets [2]netip.Prefix
	// closed holds the pod networks that the rules cover.
	closed subnet.Networks
	// routes holds the default routes, and others' and inherited routes into the pod networks.
	routes []kernel.Route
}

// New returns the subsystem, whose rules go in table.
func New(table *firewall.Table) subsystem.Subsystem {
	return &absentPods{table: table, machines: map[model.PeerKey]netip.Addr{}}
}

func (*absentPods) Name() string { return "absent pods" }

func (a *absentPods) Start(subsystem.Env) (bool, error) {
	a.table.Include(a.describe)
	return true, nil
}

func (a *absentPods) Sync(pass *model.Pass) error {
	for _, change := range pass.Changed {
		before := a.machines[change.PeerKey]
		delete(a.machines, change.PeerKey)
		if change.New != nil && pass.Node.Networks.Contains(change.New.Lease.Endpoints[change.Family].PublicIP) {
			a.machines[change.PeerKey] = change.New.Lease.Endpoints[change.Family].PublicIP
		}
		if a.machines[change.PeerKey] != before {
			a.host = nil
		}
	}
	a.peers = pass.PeerSubnets
	added, removed := a.peers.Added, a.peers.Removed
	if pass.Replanned || pass.Host != a.host || pass.Listed != a.listed {
		// Until the peers are listed, the routes that an earlier agent left stand for them.
		var inherited []kernel.Route
		if a.host = nil; !pass.Listed {
			var err error
			if inherited, err = kernel.ReadOwnRoutes(pass.Host); err != nil {
				a.table.Changed() // So that this pass's change to the peers is not lost.
				return subsystem.HoldPods(fmt.Errorf("reading the routes to peers: %w", err))
			}
		}
		a.host, a.listed = pass.Host, pass.Listed
		if next := a.planFor(pass, inherited); next.subnets != a.plan.subnets || !slices.Equal(next.closed, a.plan.closed) || !slices.Equal(next.routes, a.plan.routes) {
			a.plan = next
			a.table.Changed()
		}
	}
	for _, family := range subnet.Families {
		if a.plan.closed.Has(family) && len(added)+len(removed) > 0 {
			a.table.UpdateSet(firewall.Named(peersSet, family), elements(added, family), elements(removed, family))
		}
	}
	return nil
}

func elements(ranges subnet.Networks, family subnet.Family) (keys []nft.Element) {
	for _, p := range ranges.Of(family) {
		keys = append(keys, nft.Key(nft.Prefix(p)))
	}
	return keys
}

func (a *absentPods) planFor(pass *model.Pass, inherited []kernel.Route) plan {
	if pass.Listed && !pass.Plan.Encrypted {
		return plan{}
	}
	p := plan{subnets: pass.Node.Subnets}
	// Pods must reach the nodes, wherever those have their addresses.
	machines := slices.Collect(maps.Values(a.machines))
	for _, underlay := range pass.Node.Underlay {
		machines = append(machines, underlay.Address)
	}
	for _, route := range slices.Concat(pass.Host.Routes, inherited) {
		if !kernel.IsOverlay(route.Link) && (route.Dst.Bits() == 0 || pass.Node.Networks.Covers(route.Dst)) {
			p.routes, machines = append(p.routes, route), append(machines, route.Via)
		}
	}
	for _, network := range pass.Node.Networks {
		hasDefault := len(p.exits(subnet.FamilyOf(network.Addr()))) > 0
		if hasDefault && !pass.Plan.RoutedElsewhere && !pass.Plan.RoutesWhole(network) && !slices.ContainsFunc(machines, network.Contains) {
			p.closed = append(p.closed, network)
		}
	}
	return p
}

// exits names the links of a family's default routes.
func (p plan) exits(family subnet.Family) (links []string) {
	for _, route := range p.routes {
		if route.Dst.Bits() == 0 && subnet.FamilyOf(route.Dst.Addr()) == family && !slices.Contains(links, route.Link) {
			links = append(links, route.Link)
		}
	}
	return links
}

func (a *absentPods) describe(b firewall.Builder) {
	var routed subnet.Networks
	for _, route := range a.plan.routes {
		if route.Dst.Bits() > 0 {
			routed = append(routed, route.Dst)
		}
	}
	for _, network := range a.plan.closed {
		family := subnet.FamilyOf(network.Addr())
		to := nft.Dest(family)
		for _, link := range a.plan.exits(family) {
			b.Append(chain, firewall.Forward, nft.Rule{
				nft.OutName.Is(nft.Name(link)), to.Is(nft.Prefix(network)), nft.Source(family).Is(nft.Prefix(a.plan.subnets[family])),
				to.NotIn(b.Ranges(peersSet, family, a.peers.Ranges())), to.NotIn(b.Ranges(routedSet, family, routed)),
				nft.CtDirection.IsNot(nft.Reply), reject,
			})
		}
	}
}
