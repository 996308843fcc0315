package ruleset

import (
	"fmt"
	"math"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

// rulesOf returns one policy's share of the inet table. Its chain accepts what
// the policy allows, and returns otherwise.
func rulesOf(plan *policy.Plan, p *policy.Policy, direction policy.Direction) nft.Ruleset {
	b, name := newBuilder(plan, false), policyChain(p, direction)
	b.Chains[name] = nft.Chain{}
	for i, rule := range p.Rules[direction] {
		// Ports come first, as they are cheaper to rule out. Peers then have a
		// chain of their own, so that the two don't multiply.
		ruleName := fmt.Sprintf("%s/rule-%d", name, i)
		switch {
		case rule.AnyPeer:
			b.ports(name, rule, nft.Accept)
		case rule.AnyPort:
			b.peers(name, ruleName, rule, direction)
		default:
			b.ports(name, rule, nft.Jump(ruleName))
			b.Chains[ruleName] = nft.Chain{}
			b.peers(ruleName, ruleName, rule, direction)
		}
	}
	return b.Ruleset
}

// ports appends to a chain the rules that give a rule's ports a verdict.
func (b *builder) ports(chain string, rule policy.Rule, verdict nft.Verdict) {
	if rule.AnyPort {
		b.rule(chain, verdict)
	}
	for _, ports := range rule.Ports {
		protocol := nft.Protocol.Is(nft.Proto(uint8(ports.Protocol)))
		if ports.First == 0 && ports.Last == math.MaxUint16 {
			b.rule(chain, protocol, verdict)
		} else {
			// The port rules out more packets than the protocol, and is cheaper to read.
			b.rule(chain, nft.DestPort.Is(nft.Range(nft.Port(ports.First), nft.Port(ports.Last))), protocol, verdict)
		}
	}
	for i := range rule.NamedPorts {
		group := &rule.NamedPorts[i]
		for _, family := range b.families {
			b.rule(chain, b.lean(groupKey(group, family)).In(groupSet(group, family)), nft.Protocol.Is(nft.Proto(uint8(group.Port.Protocol))), verdict)
		}
	}
}

// peers appends to a chain the rules that accept a rule's peers.
func (b *builder) peers(chain, ruleName string, rule policy.Rule, direction policy.Direction) {
	for _, family := range b.families {
		for i := range rule.Peers {
			b.rule(chain, b.lean(peer(direction, family)).In(groupSet(&rule.Peers[i], family)), nft.Accept)
		}
		if blocks := subnet.Networks(rule.Blocks).Of(family); len(blocks) > 0 {
			set := inFamily(ruleName, family)
			b.Sets[set] = nft.Set{Key: peer(direction, family), Interval: true}
			for _, block := range blocks {
				b.add(set, nft.Key(nft.Prefix(block)))
			}
			b.rule(chain, b.lean(peer(direction, family)).In(set), nft.Accept)
		}
	}
}
