package ruleset

import (
	"slices"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// A profile is all that applies to a pod in one direction. Its chains accept or
// deny. They return only for what no NetworkPolicy of an isolated pod allows.
type profile struct {
	// chains is indexed by view. It is nil for a pod that is open.
	chains []*object
	parts  []*part
	// partial says that some were NetworkPolicies not yet written. Those allow nothing.
	partial bool
}

// holdsUpAdmin reports whether a change to the Admin tier waits only for NetworkPolicies. It must
// not: a tenant who kept rewriting a large one could put off an administrator's Deny for ever.
func (p profile) holdsUpAdmin(next []*part) bool {
	admin := inTier(next, policy.AdminTier)
	return !slices.Equal(admin, inTier(p.parts, policy.AdminTier)) && allWritten(admin) && len(inTier(next, policy.NetworkPolicyTier)) > 0
}

type profileKey struct {
	pod       policy.PodID
	direction policy.Direction
}

type profiles map[profileKey]profile

// newProfile returns the profile of some parts, in the order of evaluation.
func newProfile(s *store, parts []*part, direction policy.Direction, networks subnet.Networks) profile {
	if len(parts) == 0 {
		return profile{}
	}
	var admin []*policy.Policy
	for _, p := range inTier(parts, policy.AdminTier) {
		admin = append(admin, p.policy)
	}
	made, uncertain := profile{parts: parts, partial: !allWritten(parts)}, policy.UncertainPass(admin, direction, networks)
	for _, v := range views {
		var steps body
		addTier(s, &steps, inTier(parts, policy.AdminTier), uncertain, direction, v)
		if isolating := inTier(parts, policy.NetworkPolicyTier); len(isolating) > 0 {
			for _, p := range isolating {
				if p.chains != nil {
					steps.jump(p.chains[v])
				}
			}
		} else {
			addTier(s, &steps, inTier(parts, policy.BaselineTier), nil, direction, v)
			steps.rules = append(steps.rules, nft.Rule{nft.Accept})
		}
		// Most pods have one policy that allows anything, and perhaps a default that denies all.
		made.chains = append(made.chains, s.chainOrTarget(profileChain(direction, v), steps))
	}
	return made
}

// addTier adds a jump to one chain with the rules of a whole tier, so that a return skips the rest of it.
func addTier(s *store, steps *body, parts []*part, uncertain *policy.Policy, direction policy.Direction, v view) {
	var tier body
	for _, p := range parts {
		if p.policy == uncertain {
			tier.extend(p.denyUnknown[v])
		}
		tier.extend(p.bodies[v])
	}
	if len(tier.rules) > 0 {
		steps.jump(s.chain(tierChain(parts[0].policy.Tier, direction, v), tier))
	}
}

// verdict returns where an endpoint's packets go. Without one it is isolated.
func (b *builder) verdict(endpoint *policy.Endpoint, direction policy.Direction, v view) (verdict nft.Verdict, found bool) {
	if endpoint.Identified == nil {
		return nft.Verdict{}, false
	}
	p, found := b.profiles[profileKey{endpoint.Identified.PodID, direction}]
	if p.chains == nil {
		return nft.Accept, found
	}
	return nft.Jump(p.chains[v].name), true
}

// podMaps declares the maps from a pod's address to its verdict.
func (b *builder) podMaps(direction policy.Direction) {
	for _, family := range b.families {
		for _, v := range views {
			b.Sets[podMap(direction, family, v)] = nft.Set{Key: nft.Dest(family), Verdicts: true, Size: mostAddresses}
		}
	}
}

func (b *builder) endpoint(endpoint *policy.Endpoint) {
	// An address is out of every set between two pods, so its counts start afresh.
	if endpoint.Draining {
		return
	}
	for _, addr := range endpoint.Addresses {
		family := subnet.FamilyOf(addr)
		if endpoint.Identified != nil {
			b.add(inFamily(selfSet, family), nft.Key(nft.Addr(addr), nft.Addr(addr)))
		}
		for _, direction := range policy.Directions {
			b.add(dropSet(direction, family), addressKey(addr))
			for _, v := range views {
				if verdict, found := b.verdict(endpoint, direction, v); found {
					b.add(podMap(direction, family, v), addressKey(addr).To(verdict))
				}
			}
		}
	}
}
