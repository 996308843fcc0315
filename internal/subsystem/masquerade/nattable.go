package masquerade

import (
	"slices"
	"strings"

	"twill/internal/flannel"
	"twill/internal/instance"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/subnet"
)

const ownChain = "TWILL-POSTRTG"

// ownComment starts the comment of each of this agent's rules.
func ownComment() string { return instance.Name("twill") + " masquerading" }

// harmless holds the starts of targets that exempt no pod: those that translate
// or only log, and the chains of programs that see to their own traffic. Any
// other chain may come to hold an ACCEPT, so it is not even read.
var harmless = []string{"MASQUERADE", "SNAT", "NETMAP", "LOG", "KUBE-", "CNI-", "DOCKER", "LIBVIRT_", "cali-", "TWILL-"}

func isOwn(rule xtables.Rule) bool { return strings.HasPrefix(rule.Comment(), ownComment()) }

// A natTable is one flavour's POSTROUTING, and a chain in which twill may masquerade.
type natTable struct {
	program *xtables.Program
	// name is that of the chain: twill's own, or Flannel's.
	name               string
	exists             bool
	postrouting, chain []xtables.Rule
}

func readNAT(program *xtables.Program, postrouting []xtables.Rule, name string) (natTable, error) {
	chain, exists, err := program.ReadIfExists("nat", name)
	return natTable{program: program, name: name, exists: exists, postrouting: postrouting, chain: chain.Rules}, err
}

// readChains reads the chains of one flavour in which twill may masquerade: its own, and Flannel's.
func readChains(program *xtables.Program) (own, flannels natTable, err error) {
	postrouting, err := program.Read("nat", "POSTROUTING")
	if err != nil {
		return own, flannels, err
	}
	if own, err = readNAT(program, postrouting.Rules, instance.Name(ownChain)); err != nil {
		return own, flannels, err
	}
	flannels, err = readNAT(program, postrouting.Rules, flannel.MasqueradeChain)
	return own, flannels, err
}

func (t natTable) isFlannels() bool { return t.name == flannel.MasqueradeChain }

func (t natTable) isJump(rule xtables.Rule) bool { return rule.Target() == t.name && isOwn(rule) }

func (t natTable) hasJump() bool { return slices.ContainsFunc(t.postrouting, t.isJump) }

// hasOwn reports whether anything of twill's is there to remove.
func (t natTable) hasOwn() bool {
	return t.exists && !t.isFlannels() || t.hasJump() || slices.ContainsFunc(t.chain, isOwn)
}

// choose returns the index of the table in which to masquerade, or -1 if none
// exempts anything. Two cannot both be obeyed, so Flannel's choice is preferred.
func choose(conn *nft.Conn, tables []natTable, networks subnet.Networks) int {
	chosen := -1
	for n, t := range tables {
		if t.exempts(networks) && (chosen < 0 || t.rank(conn, networks) > tables[chosen].rank(conn, networks)) {
			chosen = n
		}
	}
	return chosen
}

// rank says how sure it is that Flannel would masquerade in this flavour.
func (t natTable) rank(conn *nft.Conn, networks subnet.Networks) int {
	switch {
	case t.isFlannels():
		return 4
	case t.flannelsPlace(networks) >= 0 || t.hasCustomRules():
		return 3
	case t.program.IsKubelets(conn): // Flannel's image goes by that.
		return 2
	case t.hasJump():
		return 1
	}
	return 0
}

// ownPlace returns the position in the chain for twill's rules: where masquerading
// is done now, so that just the same rules of an operator's come first.
func (t natTable) ownPlace() int {
	place := slices.IndexFunc(t.chain, func(rule xtables.Rule) bool {
		return isOwn(rule) || flannel.IsMarked(rule) && rule.Target() == "MASQUERADE"
	})
	if place < 0 {
		return len(t.chain)
	}
	return place
}

func (t natTable) hasCustomRules() bool { return slices.ContainsFunc(t.chain, flannel.IsCustom) }

func (t natTable) exempts(networks subnet.Networks) bool {
	return t.isFlannels() || t.hasCustomRules() ||
		slices.ContainsFunc(t.postrouting, func(rule xtables.Rule) bool { return mayExempt(rule, networks) })
}

// mayExempt reports whether a rule in POSTROUTING may keep a packet from or to
// the pod networks from the rules behind it.
func mayExempt(rule xtables.Rule, networks subnet.Networks) bool {
	avoidsPods := func(flag string) bool {
		prefix, negated := rule.Range(flag)
		return prefix.IsValid() && !negated && !slices.ContainsFunc(networks, prefix.Overlaps)
	}
	if rule.Target() == "" || flannel.IsMarked(rule) || flannel.IsMasquerade(rule, networks) || avoidsPods("-s") && avoidsPods("-d") {
		return false
	}
	return rule.Option("-g").Value != "" || !slices.ContainsFunc(harmless, func(start string) bool { return strings.HasPrefix(rule.Target(), start) })
}

// flannelsPlace returns the position in POSTROUTING at which Flannel masquerades, or -1.
func (t natTable) flannelsPlace(networks subnet.Networks) int {
	return slices.IndexFunc(t.postrouting, func(rule xtables.Rule) bool { return rule.Target() != "RETURN" && flannel.IsMasquerade(rule, networks) })
}

// ensureOwn writes twill's rules, and a jump to them in Flannel's place or else at
// the end, so that just the same rules come first.
func (t natTable) ensureOwn(p plan) (wrote bool, err error) {
	write := func(change func() error) {
		if err == nil {
			wrote, err = true, change()
		}
	}
	if !t.exists {
		write(func() error { return t.program.NewChain("nat", t.name) })
	}
	wanted, comment := p.iptablesRules(t.program.Family, t.program.HasRandomFully())
	current := slices.DeleteFunc(slices.Clone(t.chain), func(rule xtables.Rule) bool { return !isOwn(rule) })
	if len(current) != len(wanted) || slices.ContainsFunc(current, func(rule xtables.Rule) bool { return rule.Comment() != comment }) {
		// The new rules go behind the old, since iptables deletes the first of two that are alike.
		place := t.ownPlace() + len(current)
		for n, rule := range wanted {
			write(func() error { return t.program.Insert("nat", t.name, place+n+1, rule...) })
		}
		write(func() error { return t.program.DeleteFunc("nat", t.name, current, isOwn) })
	}
	if t.hasJump() {
		return wrote, err
	}
	jump := xtables.Rule{"-m", "comment", "--comment", ownComment(), "-j", t.name}
	if place := t.flannelsPlace(p.node.Networks); place >= 0 {
		write(func() error { return t.program.Insert("nat", "POSTROUTING", place+1, jump...) })
	} else {
		write(func() error { return t.program.Append("nat", "POSTROUTING", jump...) })
	}
	return wrote, err
}

// removeOwn leaves the chain itself if another's rule leads to it.
func (t natTable) removeOwn() error {
	if err := t.program.DeleteFunc("nat", "POSTROUTING", t.postrouting, t.isJump); err != nil {
		return err
	}
	if t.isFlannels() && slices.ContainsFunc(t.postrouting, func(rule xtables.Rule) bool { return rule.Target() == t.name && !isOwn(rule) }) {
		return t.program.DeleteFunc("nat", t.name, t.chain, isOwn)
	}
	return t.program.ClearAndDeleteChain("nat", t.name)
}
