package masquerade

import (
	"fmt"
	"hash/crc32"
	"slices"
	"strings"

	"twill/internal/flannel"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/subnet"
)

const (
	ownChain = "TWILL-POSTRTG"
	// ownComment starts the comment of each of twill's rules.
	ownComment = "twill masquerading"
)

// harmless holds the starts of targets that exempt no pod: those that translate
// or only log, and the chains of programs that see to their own traffic. Any
// other chain may come to hold an ACCEPT, so it is not even read.
var harmless = []string{"MASQUERADE", "SNAT", "NETMAP", "LOG", "KUBE-", "CNI-", "DOCKER", "LIBVIRT_", "cali-", "TWILL-"}

func isOwn(rule xtables.Rule) bool { return strings.HasPrefix(rule.Comment(), ownComment) }

// A natTable is what matters of one flavour's nat table.
type natTable struct {
	program *xtables.Program
	// name is that of twill's chain.
	name                       string
	hasOwn                     bool
	postrouting, own, flannels []xtables.Rule
}

func readNAT(program *xtables.Program, name string) (natTable, error) {
	t := natTable{program: program, name: name}
	postrouting, err := program.Read("nat", "POSTROUTING")
	if t.postrouting = postrouting.Rules; err != nil {
		return t, err
	}
	if slices.ContainsFunc(t.postrouting, func(rule xtables.Rule) bool { return rule.Target() == flannel.MasqueradeChain }) {
		flannels, _, err := program.ReadIfExists("nat", flannel.MasqueradeChain)
		if t.flannels = flannels.Rules; err != nil {
			return t, err
		}
	}
	own, exists, err := program.ReadIfExists("nat", name)
	t.own, t.hasOwn = own.Rules, exists
	return t, err
}

func (t natTable) isJump(rule xtables.Rule) bool { return rule.Target() == t.name }

func (t natTable) hasJump() bool { return slices.ContainsFunc(t.postrouting, t.isJump) }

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
	case t.flannelsPlace(networks) >= 0 || len(t.addedToOwn()) > 0:
		return 3
	case t.program.IsKubelets(conn): // Flannel's image goes by that.
		return 2
	case t.hasJump():
		return 1
	}
	return 0
}

// addedToOwn returns an operator's rules in twill's chain, such as those copied from Flannel's.
func (t natTable) addedToOwn() []xtables.Rule { return slices.DeleteFunc(slices.Clone(t.own), isOwn) }

func (t natTable) exempts(networks subnet.Networks) bool {
	return len(t.addedToFlannels()) > 0 || len(t.addedToOwn()) > 0 ||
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

// addedToFlannels returns the rules that an operator put into Flannel's chain,
// ahead of its masquerading.
func (t natTable) addedToFlannels() (added []xtables.Rule) {
	for _, rule := range t.flannels {
		if !flannel.IsMarked(rule) {
			added = append(added, rule)
		} else if rule.Target() == "MASQUERADE" {
			break
		}
	}
	return added
}

// flannelsPlace returns the position in POSTROUTING at which Flannel masquerades, or -1.
func (t natTable) flannelsPlace(networks subnet.Networks) int {
	return slices.IndexFunc(t.postrouting, func(rule xtables.Rule) bool { return rule.Target() != "RETURN" && flannel.IsMasquerade(rule, networks) })
}

// iptablesRules returns the same as describe, for twill's chain. Their comment
// ends in a digest of them all, since iptables does not list a rule as it was given.
func (p plan) iptablesRules(family subnet.Family, canRandomize bool) (rules []xtables.Rule, comment string) {
	networks, masquerade := p.node.Networks.Of(family), "MASQUERADE"
	if p.randomPorts && canRandomize {
		masquerade += " --random-fully"
	}
	add := func(format string, args ...any) { rules = append(rules, strings.Fields(fmt.Sprintf(format, args...))) }
	add("-m mark --mark %#x/%#[1]x -j RETURN", kubeProxyMark)
	add("-d %s -j RETURN", p.node.Subnets[family])
	for _, dest := range networks {
		for _, source := range networks {
			add("-s %s -d %s -j RETURN", source, dest)
		}
		add("-d %s -j %s", dest, masquerade)
	}
	for _, dest := range append(subnet.Networks{multicast[family]}, p.exempt.Of(family)...) {
		add("-d %s -j RETURN", dest)
	}
	for _, source := range networks {
		add("-s %s -j %s", source, masquerade)
	}
	comment = fmt.Sprintf("%s %08x", ownComment, crc32.ChecksumIEEE(fmt.Append(nil, rules)))
	for n, rule := range rules {
		rules[n] = append(xtables.Rule{"-m", "comment", "--comment", comment}, rule...)
	}
	return rules, comment
}

// ensureOwn writes twill's chain, and a jump to it in Flannel's place or else at
// the end, so that just the same rules come first.
func (t natTable) ensureOwn(p plan) (wrote bool, err error) {
	write := func(change func() error) {
		if err == nil {
			wrote, err = true, change()
		}
	}
	if !t.hasOwn {
		write(func() error { return t.program.NewChain("nat", t.name) })
	}
	wanted, comment := p.iptablesRules(t.program.Family, t.program.HasRandomFully())
	current := slices.DeleteFunc(slices.Clone(t.own), func(rule xtables.Rule) bool { return !isOwn(rule) })
	if len(current) != len(wanted) || slices.ContainsFunc(current, func(rule xtables.Rule) bool { return rule.Comment() != comment }) {
		for _, rule := range wanted {
			write(func() error { return t.program.Append("nat", t.name, rule...) })
		}
		write(func() error { return t.program.DeleteFunc("nat", t.name, current, isOwn) })
	}
	if t.hasJump() {
		return wrote, err
	}
	for _, rule := range slices.Backward(t.addedToFlannels()) {
		write(func() error { return t.program.InsertUnique("nat", t.name, 1, rule...) })
	}
	jump := xtables.Rule{"-m", "comment", "--comment", ownComment, "-j", t.name}
	if place := t.flannelsPlace(p.node.Networks); place >= 0 {
		write(func() error { return t.program.Insert("nat", "POSTROUTING", place+1, jump...) })
	} else {
		write(func() error { return t.program.Append("nat", "POSTROUTING", jump...) })
	}
	return wrote, err
}

// handBack is removeOwn, once an operator's rules are in Flannel's chain again.
func (t natTable) handBack() error {
	for _, rule := range slices.Backward(t.addedToOwn()) {
		if err := t.program.InsertUnique("nat", flannel.MasqueradeChain, 1, rule...); err != nil {
			return err
		}
	}
	return t.removeOwn()
}

func (t natTable) removeOwn() error {
	if err := t.program.DeleteFunc("nat", "POSTROUTING", t.postrouting, t.isJump); err != nil {
		return err
	}
	return t.program.ClearAndDeleteChain("nat", t.name)
}
