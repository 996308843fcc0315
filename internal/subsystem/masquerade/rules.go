package masquerade

import (
	"net/netip"
	"slices"

	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/internal/model"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

// kubeProxyMark asks kube-proxy to masquerade a packet.
const kubeProxyMark = 0x4000

const nftablesChain, exemptSet = "masquerading", "no-masquerade"

var multicast = [2]netip.Prefix{netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("ff00::/8")}

// A plan is all that the rules depend on.
type plan struct {
	// families says which are masqueraded.
	families [2]bool
	// inNftables says for which of them the agent's table does it.
	inNftables  [2]bool
	randomPorts bool
	node        model.Node
	exempt      subnet.Networks
}

func (p plan) describe(b firewall.Builder) {
	var rules []nft.Rule
	for _, family := range subnet.Families {
		if !p.families[family] {
			continue
		}
		source, dest, masquerade := nft.Source(family), nft.Dest(family), nft.Masquerade(p.randomPorts)
		pods := b.Pods(family, p.node.Networks)
		exempt := b.Ranges(exemptSet, family, append(subnet.Networks{multicast[family]}, p.exempt...))
		// NAT passes over a packet of no connection, such as a reset after a flush of
		// conntrack. Only local pods' connections are sure to pass this node both ways.
		b.Append("forward", firewall.Forward,
			nft.Rule{nft.CtState.Has(nft.Invalid), source.Is(nft.Prefix(p.node.Subnets[family])), dest.NotIn(pods), dest.NotIn(exempt), nft.Drop})
		if !p.inNftables[family] {
			continue
		}
		rules = append(rules,
			nft.Rule{source.In(pods), dest.NotIn(pods), dest.NotIn(exempt), masquerade},
			// A pod on another node would send its answer out of that node, not back through this one.
			nft.Rule{source.NotIn(pods), dest.In(pods), dest.IsNot(nft.Prefix(p.node.Subnets[family])), masquerade},
		)
	}
	if len(rules) > 0 {
		hook := nft.NAT(nft.Postrouting, priority.Masquerade)
		b.Append(nftablesChain, hook, nft.Rule{nft.Mark.Has(kubeProxyMark), nft.Return})
		b.Append(nftablesChain, hook, rules...)
	}
}

// inheritedFamilies says which families an earlier agent masqueraded in its table.
func inheritedFamilies(conn *nft.Conn, id nft.ID) (families [2]bool, err error) {
	sets, err := conn.SetsUsedBy(id, nftablesChain)
	for _, family := range subnet.Families {
		families[family] = slices.Contains(sets, firewall.Named(exemptSet, family))
	}
	return families, err
}

// isEgress reports whether a connection leaves the pod network, and is to be masqueraded.
func (p plan) isEgress(source, dest netip.Addr) bool {
	return p.families[subnet.FamilyOf(source)] && p.node.Networks.Contains(source) &&
		!p.node.Networks.Contains(dest) && !dest.IsMulticast() && !p.exempt.Contains(dest)
}
