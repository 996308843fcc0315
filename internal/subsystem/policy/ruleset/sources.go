package ruleset

import (
	"maps"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
)

// toReservedMAC matches the group addresses of IEEE 802.1D. A bridge hands frames
// for them straight to the node, as if their port were not on it.
var toReservedMAC = nft.DestMAC.Is(nft.Range(nft.Bytes(0x01, 0x80, 0xc2, 0, 0, 0), nft.Bytes(0x01, 0x80, 0xc2, 0, 0, 0x0f)))

// checkSources lets the node's subnets be a source on the pods' bridge only,
// and nothing else be one there. This also covers a pod that has no endpoint yet.
func (b *builder) checkSources() {
	const sources, fromPods = "sources", "from-pods"
	b.hook(sources, nft.Prerouting, priority.PolicySources)
	bridges := map[string]bool{kernel.PodBridge: true}
	for _, endpoint := range b.plan.Endpoints {
		bridges[endpoint.Bridge] = true
	}
	for _, bridge := range slices.Sorted(maps.Keys(bridges)) {
		b.rule(sources, nft.InName.Is(nft.Name(bridge)), nft.Goto(fromPods))
	}
	b.rule(sources, fromVeth, toReservedMAC, nft.Count(forgeries), b.deny)
	for _, family := range b.families {
		local := nft.Source(family).Is(nft.Prefix(b.plan.Subnets[family]))
		b.rule(sources, local, nft.InIndex.IsNot(nft.Number(loopbackIndex)), nft.Count(forgeries), b.deny)
		b.rule(fromPods, local, nft.Accept)
	}
	b.rule(fromPods, nft.Jump(discoveryChain))
	b.rule(fromPods, nft.Counter, b.deny)
}
