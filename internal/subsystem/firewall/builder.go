package firewall

import (
	"strings"

	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/subnet"
)

// Forward is the hook of the chain "forward", which the parts share because each
// chain with a hook costs every packet some time.
var Forward = nft.Filter(nft.Forward, priority.Forward)

// A Builder makes each chain and set when it is first used, so that the table
// holds no hook that packets would pass for nothing.
type Builder struct{ nft.Ruleset }

// Build returns the ruleset that the parts make together.
func Build(parts ...Part) nft.Ruleset {
	b := Builder{nft.Ruleset{Chains: map[string]nft.Chain{}, Sets: map[string]nft.Set{}}}
	for _, part := range parts {
		part(b)
	}
	return b.Ruleset
}

// Named returns the name of one family's set or chain.
func Named(name string, family subnet.Family) string {
	return name + "-" + strings.ToLower(family.String())
}

// Append adds rules to a chain that has a hook.
func (b Builder) Append(name string, hook nft.Hook, rules ...nft.Rule) {
	b.Chains[name] = nft.Chain{Hook: hook, Rules: append(b.Chains[name].Rules, rules...)}
}

// Jump returns a jump to a chain of the given rules.
func (b Builder) Jump(name string, rules ...nft.Rule) nft.Verdict {
	b.Chains[name] = nft.Chain{Rules: rules}
	return nft.Jump(name)
}

// Ranges returns the name of a set that holds one family of the networks.
func (b Builder) Ranges(name string, family subnet.Family, networks subnet.Networks) string {
	set := nft.Set{Key: nft.Source(family), Interval: true}
	for _, network := range networks.Of(family) {
		set.Elements = append(set.Elements, nft.Key(nft.Prefix(network)))
	}
	b.Sets[Named(name, family)] = set
	return Named(name, family)
}

// PodSet starts the names of the sets that hold the pod networks.
const PodSet = "pod-networks"

// Pods returns the name of the set that holds one family's pod networks.
func (b Builder) Pods(family subnet.Family, networks subnet.Networks) string {
	return b.Ranges(PodSet, family, networks)
}
