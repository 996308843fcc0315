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
	d, name := newDraft(plan, false), policyChain(p, direction)
	d.Chains[name] = nft.Chain{}
	for i, rule := range p.Rules[direction] {
		// Ports come first, as they are cheaper to rule out. Peers then have a
		// chain of their own, so that the two don't multiply.
		ruleName := fmt.Sprintf("%s/rule-%d", name, i)
		switch {
		case rule.AnyPeer:
			d.ports(name, rule, nft.Accept)
		case rule.AnyPort:
			d.peers(name, ruleName, rule, direction)
		default:
			d.ports(name, rule, nft.Jump(ruleName))
			d.Chains[ruleName] = nft.Chain{}
			d.peers(ruleName, ruleName, rule, direction)
		}
	}
	return d.Ruleset
}

// ports appends to a chain the rules that give a rule's ports a verdict.
func (d *draft) ports(chain string, rule policy.Rule, verdict nft.Verdict) {
	if rule.AnyPort {
		d.rule(chain, verdict)
	}
	for _, ports := range rule.Ports {
		protocol := nft.Protocol.Is(nft.Proto(uint8(ports.Protocol)))
		if ports.First == 0 && ports.Last == math.MaxUint16 {
			d.rule(chain, protocol, verdict)
		} else {
			// The port rules out more packets than the protocol, and is cheaper to read.
			d.rule(chain, nft.DestPort.Is(nft.Range(nft.Port(ports.First), nft.Port(ports.Last))), protocol, verdict)
		}
	}
	for i := range rule.NamedPorts {
		group := &rule.NamedPorts[i]
		for _, family := range d.families {
			d.rule(chain, d.lean(groupKey(group, family)).In(groupSet(group, family)), nft.Protocol.Is(nft.Proto(uint8(group.Port.Protocol))), verdict)
		}
	}
}

// peers appends to a chain the rules that accept a rule's peers.
func (d *draft) peers(chain, ruleName string, rule policy.Rule, direction policy.Direction) {
	for _, family := range d.families {
		for i := range rule.Peers {
			d.rule(chain, d.lean(peer(direction, family)).In(groupSet(&rule.Peers[i], family)), nft.Accept)
		}
		if blocks := subnet.Networks(rule.Blocks).Of(family); len(blocks) > 0 {
			set := inFamily(ruleName, family)
			d.Sets[set] = nft.Set{Key: peer(direction, family), Interval: true}
			for _, block := range blocks {
				d.add(set, nft.Key(nft.Prefix(block)))
			}
			d.rule(chain, d.lean(peer(direction, family)).In(set), nft.Accept)
		}
	}
}
