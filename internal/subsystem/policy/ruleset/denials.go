package ruleset

import (
	"fmt"
	"maps"
	"slices"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
)

// RuleDrops counts the packets that one Deny rule matched on this node.
type RuleDrops struct {
	Tier    string `json:"tier"`
	Policy  string `json:"policy"`
	Rule    string `json:"rule"`
	Packets uint64 `json:"packets"`
}

func ruleCounter(p *policy.Policy, direction policy.Direction, n int) string {
	return fmt.Sprintf("denied-%s/rule-%d", policyChain(p, direction, original), n)
}

// ReadRuleDrops returns the counts of a plan's Deny rules, by direction and then in the order of evaluation.
func ReadRuleDrops(conn *nft.Conn, plan *policy.Plan) (drops []RuleDrops, err error) {
	counters, err := conn.Counters(InetTable)
	for _, direction := range policy.Directions {
		for _, p := range slices.SortedFunc(maps.Keys(plan.Policies[direction]), policy.Compare) {
			for n := range p.Rules[direction] {
				if p.Rules[direction][n].Action == policy.Deny {
					packets := counters[ruleCounter(p, direction, n)].Packets
					drops = append(drops, RuleDrops{p.Tier.String(), p.Name, p.RuleName(direction, n), packets})
				}
			}
		}
	}
	return drops, err
}
