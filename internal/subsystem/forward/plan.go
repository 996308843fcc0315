package forward

import (
	"slices"

	"twill/internal/flannel"
	"twill/internal/linux/xtables"
	"twill/subnet"
)

// An edit is a change to FORWARD, to be made in the order of its fields.
type edit struct {
	// insert goes before the rule at position, counted from zero.
	insert   []xtables.Rule
	position int
	// unreachable holds the positions, before insert, of our rules behind one that closes the chain.
	unreachable []int
	remove      []xtables.Rule
}

// planEdit puts twill's rules as late as they can work, so that the host's
// own rules for pod traffic still hold: where Flannel's are, or else before the
// first rule that refuses everything, or else last.
func planEdit(chain xtables.Chain, read xtables.Reader, networks subnet.Networks) edit {
	var e edit
	for _, network := range networks {
		for _, side := range []string{"-s", "-d"} {
			e.insert = append(e.insert, xtables.Rule{side, network.String(), "-m", "comment", "--comment", ownComment(), "-j", "ACCEPT"})
		}
	}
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
		i := slices.IndexFunc(e.insert, func(wanted xtables.Rule) bool { return slices.Equal(wanted, rule) })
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
