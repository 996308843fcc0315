package ruleset

import (
	"fmt"
	"slices"

	"twill/internal/subsystem/policy"
)

// ruleCost is what one of nftables' rules takes from a step's budget.
const ruleCost policy.Budget = 400

// A part is one direction of one version of a policy. Its groups are filled first,
// then its rules are written, and only then do pods use it.
type part struct {
	partKey
	selection *policy.Selection
	// unwritten holds the rules that have yet to be written, in pieces.
	unwritten [][]policy.Rule
	written   bool
	// A NetworkPolicy with rules has chains, by view. Its bodies jump to its pieces.
	// A ClusterNetworkPolicy has only bodies, which go into the chains of its tier.
	chains []*object
	bodies [len(views)]body
	// denyUnknown is there if the policy passes pods. It denies addresses that may be a new one's.
	denyUnknown [len(views)]body
}

type partKey struct {
	policy    *policy.Policy
	direction policy.Direction
}

// addParts starts the parts that the plan needs.
func (t *Tables) addParts() {
	t.unwritten = map[string][]*part{}
	for _, direction := range policy.Directions {
		for p := range t.plan.Policies[direction] {
			key := partKey{p, direction}
			if t.parts[key] == nil {
				t.parts[key] = &part{partKey: key, selection: t.membership.Select(p.Groups(direction)), unwritten: piecesOf(p, direction)}
			}
			if !t.parts[key].written {
				t.unwritten[p.Namespace] = append(t.unwritten[p.Namespace], t.parts[key])
			}
		}
	}
}

// writeParts works on the unwritten parts. Each namespace has an equal share of the
// step, so that one's policies delay the pods of no other.
func (t *Tables) writeParts() {
	share := max(1, t.stepBudget/policy.Budget(max(1, len(t.unwritten))))
	for namespace, parts := range t.unwritten {
		for budget := share; budget > 0 && len(parts) > 0 && parts[0].selection.Fill(&budget); {
			if budget -= t.write(parts[0]); parts[0].written {
				parts = parts[1:]
			}
		}
		if t.unwritten[namespace] = parts; len(parts) == 0 {
			delete(t.unwritten, namespace)
		}
	}
}

// write writes a part's next piece, and its chains after the last.
func (t *Tables) write(p *part) (cost policy.Budget) {
	last := len(p.unwritten) <= 1
	for _, v := range views {
		if len(p.unwritten) == 0 {
			break
		}
		writer := ruleWriter{t.store, t.plan, t.membership, p.policy, p.direction, v, t.resolved}
		rules, name := writer.write(p.unwritten[0]), policyChain(p.policy, p.direction, v)
		cost += ruleCost * policy.Budget(len(rules.rules))
		if p.policy.Tier != policy.NetworkPolicyTier {
			p.bodies[v], p.denyUnknown[v] = rules, writer.denyUnknown()
		} else if p.bodies[v].jump(t.store.longChain(name, rules)); last {
			p.chains = append(p.chains, t.store.chainOrTarget(name, p.bodies[v]))
		}
	}
	if last {
		p.unwritten, p.written, t.switchDue = nil, true, true
	} else {
		p.unwritten = p.unwritten[1:]
	}
	return cost
}

// isolateOversized has the cluster set aside the plan's policies that have too many members.
func (t *Tables) isolateOversized() (found bool) {
	for key, p := range t.parts {
		if p.selection.Members() > t.maxMembers && t.plan.Policies[key.direction][key.policy] {
			fault := fmt.Sprintf("has selectors that together match more than the limit of %d addresses: make them fewer or narrower", t.maxMembers)
			t.cluster.Isolate(key.policy, fault)
			found = true
		}
	}
	return found
}

// switchProfiles gives each pod the profile of its policies once they are all
// written. Until then it keeps the one that it has, or stays isolated.
func (t *Tables) switchProfiles() {
	next := profiles{}
	for i := range t.plan.Endpoints {
		endpoint := &t.plan.Endpoints[i]
		if endpoint.Identified == nil {
			continue
		}
		for _, direction := range policy.Directions {
			key, parts := profileKey{endpoint.Identified.PodID, direction}, t.partsOf(endpoint, direction)
			switch last, had := t.profiles[key]; {
			case had && !last.partial && slices.Equal(parts, last.parts):
				next[key] = last
			case allWritten(parts), had && last.holdsUpAdmin(parts):
				next[key] = newProfile(t.store, parts, direction, t.plan.PodNetworks)
			case had:
				next[key] = last
			}
		}
	}
	t.profiles = next
}

func (t *Tables) partsOf(endpoint *policy.Endpoint, direction policy.Direction) (parts []*part) {
	for _, p := range endpoint.Policies[direction] {
		parts = append(parts, t.parts[partKey{p, direction}])
	}
	return parts
}

func allWritten(parts []*part) bool {
	return !slices.ContainsFunc(parts, func(p *part) bool { return !p.written })
}

func inTier(parts []*part, tier policy.Tier) []*part {
	return slices.DeleteFunc(slices.Clone(parts), func(p *part) bool { return p.policy.Tier != tier })
}

// removeUnused deletes the chains that neither the plan nor a profile needs.
// Their groups are only noted: a packet may still be on its way through the chains.
func (t *Tables) removeUnused() {
	inProfile := make(map[*part]bool, len(t.parts))
	for _, p := range t.profiles {
		t.store.keep(p.chains...)
		for _, used := range p.parts {
			inProfile[used] = true
		}
	}
	for key, p := range t.parts {
		if !inProfile[p] && !t.plan.Policies[key.direction][key.policy] {
			t.unused = append(t.unused, p.selection)
			delete(t.parts, key)
			continue
		}
		t.store.keep(p.chains...)
		for _, rules := range p.bodies {
			t.store.keep(rules.uses...)
		}
	}
	t.store.sweep()
}
