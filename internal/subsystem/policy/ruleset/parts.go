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
	written   bool
	// A NetworkPolicy with rules has chains, by view. A ClusterNetworkPolicy has
	// bodies, which go into the chains of its tier.
	chains []*object
	bodies [len(views)]body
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
				t.parts[key] = &part{partKey: key, selection: t.membership.Select(p.Groups(direction))}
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
		for budget := share; budget > 0 && len(parts) > 0 && parts[0].selection.Fill(&budget); parts = parts[1:] {
			budget -= t.write(parts[0])
		}
		if t.unwritten[namespace] = parts; len(parts) == 0 {
			delete(t.unwritten, namespace)
		}
	}
}

func (t *Tables) write(p *part) (cost policy.Budget) {
	p.written, t.switchDue = true, true
	if len(p.policy.Rules[p.direction]) == 0 {
		return 0
	}
	for _, v := range views {
		rules := ruleWriter{t.store, t.plan, t.membership, p.policy, p.direction, v, t.resolved}.write()
		cost += ruleCost * policy.Budget(len(rules.rules))
		if p.policy.Tier == policy.NetworkPolicyTier {
			p.chains = append(p.chains, t.store.longChain(policyChain(p.policy, p.direction, v), rules))
		} else {
			p.bodies[v] = rules
		}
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
			key := profileKey{endpoint.Identified.PodID, direction}
			last, had := t.profiles[key]
			switch parts, written := t.partsOf(endpoint, direction); {
			case had && (!written || slices.Equal(parts, last.parts)):
				next[key] = last
			case written:
				next[key] = newProfile(t.store, parts, direction)
			}
		}
	}
	t.profiles = next
}

func (t *Tables) partsOf(endpoint *policy.Endpoint, direction policy.Direction) (parts []*part, written bool) {
	for _, p := range endpoint.Policies[direction] {
		found := t.parts[partKey{p, direction}]
		if !found.written {
			return nil, false
		}
		parts = append(parts, found)
	}
	return parts, true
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
