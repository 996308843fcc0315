package masquerade

import (
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"strings"

	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/podrules"
	"twill/internal/subsystem/firewall"
	"twill/subnet"
)

// kubeProxyMark asks kube-proxy to masquerade a packet.
const kubeProxyMark = 0x4000

// notExemptMark says that a packet has passed every exemption in iptables. The bit
// is the one with which host ports ask for masquerading.
const notExemptMark = 1 << podrules.DefaultMarkBit

const nftablesChain, exemptChain, exemptSet = "masquerading", "exempt-from-ipmasq", "no-masquerade"

var multicast = [2]netip.Prefix{netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("ff00::/8")}

// A plan is all that the rules depend on.
type plan struct {
	// families says which are masqueraded.
	families [2]bool
	// inNftables says for which of them the agent's table does it.
	inNftables [2]bool
	// byPlugin says that the plugin masquerades too, for pods with ipMasq.
	byPlugin bool
	// inIptables says in which families twill's rules in iptables see what is not exempt.
	inIptables  [2]bool
	randomPorts bool
	node        model.Node
	exempt      subnet.Networks
}

// needed reports whether a family is masqueraded at all.
func (p plan) needed(family subnet.Family) bool {
	return p.families[family] || p.byPlugin && p.node.Subnets[family].IsValid()
}

func (p plan) describe(b firewall.Builder) {
	var rules []nft.Rule
	for _, family := range subnet.Families {
		if p.byPlugin && p.needed(family) && p.inIptables[family] {
			// What iptables exempts still goes on to the plugin's chain, unless it is bound to its address first.
			b.Append(exemptChain, nft.NAT(nft.Postrouting, priority.PluginExemptions), nft.Rule{
				nft.Source(family).Is(nft.Prefix(p.node.Subnets[family])), nft.Dest(family).NotIn(b.Pods(family, p.node.Networks)),
				nft.Mark.Lacks(notExemptMark), nft.KeepSource(family),
			})
		}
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

// iptablesRules returns the same as describe, for twill's chain. Their comment
// ends in a digest of them all, since iptables does not list a rule as it was given.
// Each names this agent's pods, since agents may share Flannel's chain.
func (p plan) iptablesRules(family subnet.Family, canRandomize bool) (rules []xtables.Rule, comment string) {
	networks, masquerade := p.node.Networks.Of(family), "MASQUERADE"
	if p.randomPorts && canRandomize {
		masquerade += " --random-fully"
	}
	add := func(format string, args ...any) { rules = append(rules, strings.Fields(fmt.Sprintf(format, args...))) }
	add("-m mark --mark %#x/%#[1]x -j RETURN", kubeProxyMark)
	add("-d %s -j RETURN", p.node.Subnets[family])
	kept := slices.Concat(networks, subnet.Networks{multicast[family]})
	if p.families[family] {
		kept = append(kept, p.exempt.Of(family)...)
	}
	for _, source := range networks {
		for _, dest := range kept {
			add("-s %s -d %s -j RETURN", source, dest)
		}
	}
	if p.families[family] {
		for _, network := range networks {
			add("-d %s -j %s", network, masquerade)
			add("-s %s -j %s", network, masquerade)
		}
	} else {
		add("-s %s -j MARK --set-xmark %#x/%#[2]x", p.node.Subnets[family], notExemptMark)
	}
	comment = fmt.Sprintf("%s %08x", ownComment(), crc32.ChecksumIEEE(fmt.Append(nil, rules)))
	for n, rule := range rules {
		rules[n] = append(xtables.Rule{"-m", "comment", "--comment", comment}, rule...)
	}
	return rules, comment
}

// inherited returns what an earlier agent's table shows of its plan.
func inherited(conn *nft.Conn) (p plan, err error) {
	masquerading, err := conn.SetsUsedBy(firewall.ID(), nftablesChain)
	if err != nil {
		return p, err
	}
	exempting, err := conn.SetsUsedBy(firewall.ID(), exemptChain)
	for _, family := range subnet.Families {
		p.inNftables[family] = slices.Contains(masquerading, firewall.Named(exemptSet, family))
		p.inIptables[family] = slices.Contains(exempting, firewall.Named(firewall.PodSet, family))
	}
	return p, err
}

// isEgress reports whether a connection leaves the pod network, and is to be masqueraded.
func (p plan) isEgress(source, dest netip.Addr) bool {
	return p.needed(subnet.FamilyOf(source)) && p.node.Networks.Contains(source) &&
		!p.node.Networks.Contains(dest) && !dest.IsMulticast() && !p.exempt.Contains(dest)
}
