package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"twill/internal/finding"
	"twill/internal/kubeapi"
	"twill/internal/lookup"
)

// MergeReports gives one line to each check that passed everywhere, and one to
// each fault, with the nodes that have it.
func MergeReports(answers []Answer[finding.Report]) (merged finding.Report) {
	type result struct {
		passed          int
		faults, unknown tally
	}
	order, results := []string{"answer"}, map[string]*result{"answer": {faults: failures(answers)}}
	for _, answer := range answers {
		if answer.Answer == nil {
			continue
		}
		results["answer"].passed++
		for _, check := range *answer.Answer {
			if results[check.Check] == nil {
				order, results[check.Check] = append(order, check.Check), &result{faults: tally{}, unknown: tally{}}
			}
			r := results[check.Check]
			for _, fault := range check.Faults {
				r.faults.add(fault, answer.Node)
			}
			if check.Unknown != "" {
				r.unknown.add(check.Unknown, answer.Node)
			} else if check.Passed() {
				r.passed++
			}
		}
	}
	for _, name := range order {
		r := results[name]
		check := finding.Check{Check: name, Found: fmt.Sprintf("on %d of %d nodes", r.passed, len(answers))}
		for _, fault := range r.faults.commonest() {
			check.Faults = append(check.Faults, finding.Some(r.faults[fault])+": "+fault)
		}
		if unknown := r.unknown.commonest(); len(unknown) > 0 {
			check.Unknown = finding.Some(r.unknown[unknown[0]]) + ": " + unknown[0]
		}
		merged = append(merged, check)
	}
	return merged
}

// Resolve looks up the names in a query, with the caller's rights.
func (c *Client) Resolve(ctx context.Context, nodes []Node, query lookup.Query) (lookup.Plan, error) {
	api, err := kubeapi.New(c.config)
	if err != nil {
		return lookup.Plan{}, err
	}
	return lookup.Resolver{API: api, Locate: func(addr netip.Addr) (string, bool) {
		for _, node := range nodes {
			if i := slices.IndexFunc(node.ranges, func(p netip.Prefix) bool { return p.Contains(addr) }); i >= 0 {
				return node.Name, !node.ranges[i].IsSingleIP()
			}
		}
		return "", false
	}}.Resolve(ctx, query)
}

// Involved returns the nodes on a connection's way, in its order.
func Involved(nodes []Node, plan lookup.Plan) []Node {
	var source, entry, targets []Node
	for _, node := range nodes {
		switch {
		case node.Name == plan.Source.Node:
			source = append(source, node)
		case plan.Via != nil && node.Name == plan.Via.Node:
			entry = append(entry, node)
		case slices.ContainsFunc(plan.Targets, func(t lookup.Target) bool { return t.Node == node.Name }):
			targets = append(targets, node)
		}
	}
	return slices.Concat(source, entry, targets)
}

// PlanFlag hands a plan to a node, which then needs no right to look anything up.
func PlanFlag(plan lookup.Plan) string {
	encoded, _ := json.Marshal(plan) // Strings, numbers and addresses always encode.
	return "--plan=" + string(encoded)
}

// Trace has each node with an end of a connection follow its part of the way.
func (c *Client) Trace(ctx context.Context, nodes []Node, plan lookup.Plan, timeout time.Duration) (finding.Report, error) {
	report := plan.Report()
	if len(plan.Targets) == 0 {
		return report, nil
	}
	if nodes = Involved(nodes, plan); len(nodes) == 0 {
		return nil, fmt.Errorf("neither %s nor %s is a node's or a pod's address", plan.Source, plan.Targets[0].End)
	}
	for _, answer := range Ask[finding.Report](ctx, c, nodes, Query{Args: []string{"doctor", "--json", PlanFlag(plan)}, Pace: Pace{Timeout: timeout}}) {
		if answer.Answer == nil {
			answer.Answer = &finding.Report{{Check: "agent", Unknown: "the way on this node is not followed: " + answer.Error}}
		}
		for _, check := range *answer.Answer {
			check.Node = answer.Node
			report = append(report, check)
		}
	}
	return report, nil
}
