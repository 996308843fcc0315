package forward

import (
	"slices"

	"twill/internal/flannel"
	"twill/internal/linux/xtables"
	"twill/subnet"
)

// An edit is a change to a chain, to be made in the order of its fields.
type edit struct {
	// insert goes before the rule at position, counted from zero.
	insert   []xtables.Rule
	position int
	// unreachable holds the positions, before insert, of our rules behind one that closes the chain.
	unreachable []int
	remove      []xtables.Rule
}

func ownRule(target string, matches ...string) xtables.Rule {
	return append(matches, "-m", "comment", "--comment", ownComment(), "-j", target)
}

// accepting returns twill's rules for the pod networks.
func accepting(networks subnet.Networks) (rules []xtables.Rule) {
	for _, network := range networks {
		rules = append(rules, ownRule("ACCEPT", "-s", network.String()), ownRule("ACCEPT", "-d", network.String()))
	}
	return rules
}

// planEdit puts twill's rules as late as they can work, so that the host's
// own rules for pod traffic still hold: where Flannel's are, or else before the
// first rule that refuses everything, or else last.
func planEdit(chain xtables.Chain, read xtables.Reader, networks subnet.Networks, wanted []xtables.Rule) edit {
	e := edit{insert: wanted}
	end := slices.IndexFunc(chain.Rules, read.Closes)
	if end < 0 {
		end = len(chain.Rules)
	}
	if e.position = slices.IndexFunc(chain.Rules[:end], func(rule xtables.Rule) bool { return flannel.Is(rule, networks) }); e.position < 0 {
		e.position = end
	}
	for position, rule := range chain.Rules {
		if !isOwn(rule) {
			continue
		}
		i := slices.IndexFunc(e.insert, func(missing xtables.Rule) bool { return slices.Equal(missing, rule) })
		switch {
		case position > end:
			e.unreachable = append(e.unreachable, position)
		case i >= 0:
			e.insert = slices.Delete(e.insert, i, i+1)
		default:
			e.remove = append(e.remove, rule)
		}
	}
	return e
}
