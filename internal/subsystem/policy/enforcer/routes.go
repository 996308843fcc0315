package enforcer

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem/policy"
)

// addRouted gives each attachment what the node routes through it, as to a VPN gateway.
func (n node) addRouted(attachments []policy.Attachment) {
	for i := range attachments {
		through := func(r kernel.Route) bool { return slices.Contains(attachments[i].Addresses, r.Via) }
		if !slices.ContainsFunc(n.host.Routes, through) {
			continue
		}
		// As in the kernel, the longest prefix wins, and then the lowest metric.
		var routed netipx.IPSetBuilder
		for _, route := range slices.SortedFunc(slices.Values(n.host.Routes), func(a, b kernel.Route) int {
			return cmp.Or(a.Dst.Bits()-b.Dst.Bits(), b.Metric-a.Metric)
		}) {
			if through(route) {
				routed.AddPrefix(route.Dst)
			} else {
				routed.RemovePrefix(route.Dst)
			}
		}
		attachments[i].Routed = n.outsidePodNetworks(&routed)
	}
}

// secondary returns the subnets of the other networks on the pods' bridges, such as Multus adds.
func (n node) secondary(all []model.Endpoint) []netip.Prefix {
	bridges := map[string]bool{kernel.PodBridge: true}
	for _, port := range all {
		bridges[port.Bridge] = bridges[port.Bridge] || slices.ContainsFunc(port.Addresses, n.isLocal)
	}
	var subnets netipx.IPSetBuilder
	for _, port := range all {
		if bridges[port.Bridge] && !slices.ContainsFunc(port.Addresses, n.isLocal) {
			for _, prefix := range port.Subnets {
				subnets.AddPrefix(prefix)
			}
		}
	}
	// No pod may pass for a host on another of the node's links.
	for _, route := range n.host.Routes {
		if !route.Via.IsValid() && route.Dst.Bits() > 0 && !bridges[route.Link] {
			subnets.RemovePrefix(route.Dst)
		}
	}
	return n.outsidePodNetworks(&subnets)
}

func (n node) outsidePodNetworks(addresses *netipx.IPSetBuilder) []netip.Prefix {
	for _, network := range n.networks {
		addresses.RemovePrefix(network)
	}
	set, _ := addresses.IPSet() // It fails only on an invalid prefix, and has the others.
	return set.Prefixes()
}
