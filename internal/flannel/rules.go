// Package flannel is what twill knows of the rules that Flannel writes: enough
// to remove them at a takeover, and to see that they are back before twill's go.
package flannel

import (
	"errors"
	"slices"
	"strings"

	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/subnet"
)

// Flannel's own chains in iptables, since v0.20. Before that, its rules were in
// POSTROUTING and FORWARD themselves.
const (
	MasqueradeChain = "FLANNEL-POSTRTG"
	ForwardChain    = "FLANNEL-FWD"
)

// IsMarked reports whether a rule has a comment of Flannel's, or has none and leads to its chain.
func IsMarked(rule xtables.Rule) bool {
	// One rule of v0.16.3 has the third.
	return slices.Contains([]string{"flanneld masq", "flanneld forward", "flannel masq"}, rule.Comment()) ||
		rule.Comment() == "" && (rule.Target() == MasqueradeChain || rule.Target() == ForwardChain)
}

// Is reports whether a rule is one that Flannel writes for the pod networks. It
// may be an operator's copy, if it is not marked.
func Is(rule xtables.Rule, networks subnet.Networks) bool {
	return IsMarked(rule) && !isForOthers(rule, networks) || shapeOf(rule, networks) != 0
}

// isForOthers reports whether a rule names only addresses outside the networks,
// as those of a second flanneld on the host do.
func isForOthers(rule xtables.Rule, networks subnet.Networks) bool {
	source, _ := rule.Range("-s")
	dest, _ := rule.Range("-d")
	return (source.IsValid() || dest.IsValid()) && !slices.ContainsFunc(networks, source.Overlaps) && !slices.ContainsFunc(networks, dest.Overlaps)
}

// A shape tells the rules of Flannel up to v0.16, which have no comment.
type shape uint8

const (
	podToPod shape = 1 << iota
	podToOutside
	outsideToLocalPod
	outsideToPod
	acceptFrom
	acceptTo

	// signature is in every release, and is more than an operator would write by chance.
	signature = podToPod | podToOutside | outsideToPod
)

func shapeOf(rule xtables.Rule, networks subnet.Networks) shape {
	text := strings.TrimSuffix(rule.String(), " --random-fully")
	dest, _ := rule.Range("-d")
	for _, network := range networks {
		multicast := [...]string{"224.0.0.0/4", "ff00::/8"}[subnet.FamilyOf(network.Addr())]
		switch n := network.String(); text {
		case "-s " + n + " -d " + n + " -j RETURN":
			return podToPod
		case "-s " + n + " ! -d " + multicast + " -j MASQUERADE":
			return podToOutside
		case "! -s " + n + " -d " + dest.String() + " -j RETURN":
			if subnet.Covers(network, dest) {
				return outsideToLocalPod
			}
		case "! -s " + n + " -d " + n + " -j MASQUERADE":
			return outsideToPod
		case "-s " + n + " -j ACCEPT":
			return acceptFrom
		case "-d " + n + " -j ACCEPT":
			return acceptTo
		}
	}
	return 0
}

// IsMasquerade is Is for a rule in POSTROUTING, where an ACCEPT is never Flannel's.
func IsMasquerade(rule xtables.Rule, networks subnet.Networks) bool {
	return rule.Target() != "ACCEPT" && Is(rule, networks)
}

// Replaced says which of Flannel's jobs twill does. Rules without a mark go only
// where it does theirs, and only if POSTROUTING shows that Flannel wrote them.
type Replaced struct {
	Masquerade [2]bool
	Forward    bool
}

// RemoveRules takes Flannel's rules for the pod networks out of every flavour of iptables.
func RemoveRules(conn *nft.Conn, networks subnet.Networks, replaced Replaced) error {
	wasOld := map[xtables.Flavor]bool{}
	err := xtables.EachProgram(conn, "nat", "POSTROUTING", func(program *xtables.Program) error {
		found, err := program.Read("nat", "POSTROUTING")
		var shapes shape
		for _, rule := range found.Rules {
			shapes |= shapeOf(rule, networks)
		}
		wasOld[program.Flavor] = shapes&signature == signature
		return err
	})
	// FORWARD goes first, so that a second try still finds the signature.
	forwardErr := xtables.EachProgram(conn, "filter", "FORWARD", func(program *xtables.Program) error {
		return remove(program, "filter", "FORWARD", ForwardChain, networks, func(rule xtables.Rule) bool {
			return Is(rule, networks) && (IsMarked(rule) || wasOld[program.Flavor] && replaced.Forward)
		})
	})
	if err = errors.Join(err, forwardErr); err != nil {
		return err
	}
	return xtables.EachProgram(conn, "nat", "POSTROUTING", func(program *xtables.Program) error {
		return remove(program, "nat", "POSTROUTING", MasqueradeChain, networks, func(rule xtables.Rule) bool {
			return IsMasquerade(rule, networks) && (IsMarked(rule) || wasOld[program.Flavor] && replaced.Masquerade[program.Family])
		})
	})
}

func remove(program *xtables.Program, table, builtin, chain string, networks subnet.Networks, goes func(xtables.Rule) bool) error {
	outer, err := program.Read(table, builtin)
	if err != nil {
		return err
	}
	inner, hasChain, err := program.ReadIfExists(table, chain)
	if err != nil {
		return err
	}
	// Every flanneld on a host uses the same chain.
	if slices.ContainsFunc(inner.Rules, func(rule xtables.Rule) bool { return IsMarked(rule) && isForOthers(rule, networks) }) {
		return program.DeleteFunc(table, chain, inner.Rules, func(rule xtables.Rule) bool { return goes(rule) && rule.Option("--mark").Value == "" })
	}
	// twill's rules go into Flannel's chain where an operator has some there. Until they have, nothing may go.
	stillUsed := slices.ContainsFunc(outer.Rules, func(rule xtables.Rule) bool { return rule.Target() == chain && !goes(rule) })
	if !stillUsed && slices.ContainsFunc(inner.Rules, IsCustom) {
		return nil
	}
	if err := program.DeleteFunc(table, builtin, outer.Rules, goes); err != nil || !hasChain {
		return err
	}
	if stillUsed {
		return program.DeleteFunc(table, chain, inner.Rules, goes)
	}
	return program.ClearAndDeleteChain(table, chain)
}
