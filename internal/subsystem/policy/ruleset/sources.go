package ruleset

import (
	"maps"
	"net/netip"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/subnet"
)

// toReservedMAC matches the group addresses of IEEE 802.1D. A bridge hands frames
// for them straight to the node, as if their port were not on it.
var toReservedMAC = nft.DestMAC.Is(nft.Range(nft.Bytes(0x01, 0x80, 0xc2, 0, 0, 0), nft.Bytes(0x01, 0x80, 0xc2, 0, 0, 0x0f)))

// checkSources lets the node's subnets be a source on the pods' bridge only,
// and nothing be one there but what belongs to a port. This also covers a pod that has no endpoint yet.
func (b *builder) checkSources() {
	const sources, fromPods = "sources", "from-pods"
	b.hook(sources, nft.Prerouting, priority.PolicySources)
	for _, bridge := range b.bridges() {
		b.rule(sources, nft.InName.Is(nft.Name(bridge)), nft.Goto(fromPods))
	}
	b.rule(sources, fromVeth, toReservedMAC, nft.Count(forgeries), b.deny)
	for _, family := range b.families {
		local := nft.Source(family).Is(nft.Prefix(b.plan.Subnets[family]))
		b.rule(sources, local, nft.InIndex.IsNot(loopback), nft.Count(forgeries), b.deny)
		b.rule(fromPods, local, nft.Accept)
	}
	for _, prefix := range b.routed() {
		b.rule(fromPods, sourceIn(prefix), nft.RoutedBack, nft.Accept)
	}
	for _, prefix := range b.plan.Secondary {
		b.rule(fromPods, sourceIn(prefix), nft.Accept)
	}
	b.rule(fromPods, nft.Jump(discoveryChain))
	b.rule(fromPods, nft.Counter, b.deny)
}

func sourceIn(prefix netip.Prefix) nft.Expr {
	return nft.Source(subnet.FamilyOf(prefix.Addr())).Is(nft.Prefix(prefix))
}

// bridges names the bridges that have the pods.
func (b *builder) bridges() []string {
	bridges := map[string]bool{kernel.PodBridge: true}
	for _, endpoint := range b.plan.Endpoints {
		bridges[endpoint.Bridge] = true
	}
	return slices.Sorted(maps.Keys(bridges))
}

// routed returns all that the node routes through its pods.
func (b *builder) routed() (prefixes []netip.Prefix) {
	for _, endpoint := range b.plan.Endpoints {
		prefixes = append(prefixes, endpoint.Routed...)
	}
	return prefixes
}
