package ruleset

import (
	"slices"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

func (b *builder) endpoint(endpoint *policy.Endpoint) {
	// An address is out of every set between two pods, so its counts start afresh.
	if endpoint.Draining {
		return
	}
	for _, direction := range policy.Directions {
		verdict := nft.Accept
		if policies := endpoint.Policies[direction]; len(policies) > 0 {
			// Not Goto: to a packet that is under way during the change, a new
			// chain looks empty, and must not count as an accept.
			verdict = nft.Jump(b.profile(policies, direction))
		}
		for _, addr := range endpoint.Addresses {
			family := subnet.FamilyOf(addr)
			b.add(dropSet(direction, family), addressKey(addr))
			if endpoint.Identified != nil {
				b.add(podMap(direction, family), addressKey(addr).To(verdict))
				b.add(inFamily(selfSet, family), nft.Key(nft.Addr(addr), nft.Addr(addr)))
			}
		}
	}
}

// profile returns the chain that tries each of the policies in turn, and returns if none accepts.
func (b *builder) profile(policies []*policy.Policy, direction policy.Direction) string {
	// Most pods have one policy that allows anything, and perhaps a default that denies all.
	allowing := slices.DeleteFunc(slices.Clone(policies), func(p *policy.Policy) bool { return len(p.Rules[direction]) == 0 })
	if len(allowing) == 1 {
		return policyChain(allowing[0], direction)
	}
	name := profileChain(allowing, direction)
	if _, written := b.Chains[name]; !written {
		b.Chains[name] = nft.Chain{}
		for _, p := range allowing {
			b.rule(name, nft.Jump(policyChain(p, direction)))
		}
	}
	return name
}

// own returns the address of the pod that is filtered, and peer that of the other end.
func own(direction policy.Direction, family subnet.Family) nft.Field {
	if direction == policy.Ingress {
		return nft.Dest(family)
	}
	return nft.Source(family)
}

func peer(direction policy.Direction, family subnet.Family) nft.Field {
	if direction == policy.Ingress {
		return nft.Source(family)
	}
	return nft.Dest(family)
}
