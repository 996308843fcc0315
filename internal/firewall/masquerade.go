package firewall

import (
	"net/netip"

	"twill/internal/linux/nft"
	"twill/subnet"
)

// kubeProxyMark asks kube-proxy to masquerade a packet.
const kubeProxyMark = 0x4000

// kube-proxy and iptables translate sources at priority 100. The first hook
// that translates a connection is the last to be asked.
var (
	beforeKubeProxy = nft.NAT(nft.Postrouting, 90)
	afterKubeProxy  = nft.NAT(nft.Postrouting, 110)
)

var multicast = [2]netip.Prefix{netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("ff00::/8")}

func (p plan) masquerades(family subnet.Family) bool {
	return p.Masquerade && p.config.Masquerade[family] && p.node.Subnets[family].IsValid()
}

func (p plan) masquerade(b builder) {
	var rules []nft.Rule
	for _, family := range subnet.Families {
		if !p.masquerades(family) {
			continue
		}
		source, dest, masquerade := nft.Source(family), nft.Dest(family), nft.Masquerade(p.RandomPorts)
		pods := b.ranges(podsSet, family, p.node.Networks)
		exempt := b.ranges(exemptSet, family, append(subnet.Networks{multicast[family]}, p.config.NoMasquerade...))
		rules = append(rules,
			nft.Rule{source.In(pods), dest.NotIn(pods), dest.NotIn(exempt), masquerade},
			// A pod on another node would send its answer out of that node, not back through this one.
			nft.Rule{source.NotIn(pods), dest.In(pods), dest.IsNot(nft.Prefix(p.node.Subnets[family])), masquerade},
		)
	}
	if len(rules) > 0 {
		b.add("masquerading", afterKubeProxy, nft.Rule{nft.Mark.Has(kubeProxyMark), nft.Return})
		b.add("masquerading", afterKubeProxy, rules...)
	}
}

// isEgress reports whether the first of masquerade's rules takes a connection.
func (p plan) isEgress(source, dest netip.Addr) bool {
	return p.masquerades(subnet.FamilyOf(source)) && p.node.Networks.Contains(source) &&
		!p.node.Networks.Contains(dest) && !dest.IsMulticast() && !p.config.NoMasquerade.Contains(dest)
}
