package masquerade

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"twill/internal/flannel"
	"twill/internal/linux/xtables"
	"twill/subnet"
)

// An Exemption is an iptables rule that kept pod traffic from Flannel's
// masquerading. It has no such effect on another table, and so none on twill's.
type Exemption struct {
	// Dest is what to list under NoMasquerade. It is zero if the rule goes by something else.
	Dest netip.Prefix `json:"dest,omitzero"`
	// Rule is the command that would add the rule.
	Rule string `json:"rule"`
}

func (e Exemption) String() string { return e.Rule }

// unrelatedChains start the names of chains whose programs see to their own
// traffic. There can be one for each pod, so they are not read.
var unrelatedChains = []string{"KUBE-", "CNI-", "cali-", "DOCKER", "LIBVIRT_", "MASQUERADE", "SNAT"}

func findExemptions(flavor xtables.Flavor, read xtables.Reader, networks, noMasquerade subnet.Networks) ([]Exemption, error) {
	var found []Exemption
	var search func(name string, chain xtables.Chain)
	search = func(name string, chain xtables.Chain) {
		// A RETURN matters where it skips the chain's masquerading, or ends POSTROUTING.
		returnExempts := chain.Policy != "" || slices.ContainsFunc(chain.Rules, func(r xtables.Rule) bool { return r.Target() == "MASQUERADE" })
		for _, rule := range chain.Rules {
			target := rule.Target()
			if source := rangeOf(rule, "-s"); source.IsValid() && !slices.ContainsFunc(networks, source.Overlaps) {
				continue
			}
			if target == "ACCEPT" || target == "RETURN" && returnExempts {
				dest := rangeOf(rule, "-d")
				if !flannel.Masquerade.Has(rule) && !networks.Covers(dest) && !noMasquerade.Covers(dest) && !dest.Addr().IsMulticast() {
					found = append(found, Exemption{dest, fmt.Sprintf("%s -t nat -A %s %s", flavor, name, rule)})
				}
			} else if !slices.ContainsFunc(unrelatedChains, func(start string) bool { return strings.HasPrefix(target, start) }) {
				if inner, isChain := read.Follow(rule); isChain {
					search(target, inner)
				}
			}
		}
	}
	postrouting, err := read("POSTROUTING")
	search("POSTROUTING", postrouting)
	return found, err
}

// rangeOf returns the range that a rule's -s or -d selects, or zero.
func rangeOf(rule xtables.Rule, flag string) netip.Prefix {
	option := rule.Option(flag)
	if prefix, err := netip.ParsePrefix(option.Value); err == nil && !option.Negated {
		return prefix
	}
	return netip.Prefix{}
}
