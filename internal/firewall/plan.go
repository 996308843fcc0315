package firewall

import (
	"net/netip"
	"strings"

	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/subnet"
)

// A plan is all that the agent's table depends on.
type plan struct {
	Options
	config  *subnet.Config
	node    model.Node
	tunnels []model.Tunnel
	peers   []netip.Addr
}

// The table's sets. Each exists once for each family that needs it.
const (
	podsSet      = "pod-networks"
	exemptSet    = "no-masquerade"
	peersSet     = "peers"
	sourcesSet   = "tunnel-sources"
	strangersSet = "strangers"
)

func named(name string, family subnet.Family) string {
	return name + "-" + strings.ToLower(family.String())
}

func (p plan) ruleset() nft.Ruleset {
	b := builder{nft.Ruleset{Chains: map[string]nft.Chain{}, Sets: map[string]nft.Set{}}}
	p.masquerade(b)
	p.guardTunnels(b)
	return b.Ruleset
}

// A builder makes each chain and set when it is first used, so that the table
// holds no hook that packets would pass for nothing.
type builder struct{ nft.Ruleset }

func (b builder) add(name string, hook nft.Hook, rules ...nft.Rule) {
	b.Chains[name] = nft.Chain{Hook: hook, Rules: append(b.Chains[name].Rules, rules...)}
}

// jump returns a jump to a chain of the given rules.
func (b builder) jump(name string, rules ...nft.Rule) nft.Verdict {
	b.Chains[name] = nft.Chain{Rules: rules}
	return nft.Jump(name)
}

// ranges returns the name of a set that holds one family of the networks.
func (b builder) ranges(name string, family subnet.Family, networks subnet.Networks) string {
	set := nft.Set{Key: nft.Source(family), Interval: true}
	for _, network := range networks.Of(family) {
		set.Elements = append(set.Elements, nft.Key(nft.Prefix(network)))
	}
	b.Sets[named(name, family)] = set
	return named(name, family)
}
