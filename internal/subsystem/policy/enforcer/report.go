package enforcer

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"twill/internal/control"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// Section is policy's part of the status.
const Section = status.Section[Status]("policy")

// The questions that the agent answers about policy.
var (
	StatusEndpoint  = control.Endpoint[struct{}, Status]("/policy/status")
	ExplainEndpoint = control.Endpoint[policy.Query, Explanation]("/policy/explain")
)

// Status is how policy stands on a node.
type Status struct {
	// Mode is the value of --network-policy. With off, the rest is zero.
	Mode     string `json:"mode"`
	State    State  `json:"state,omitempty"`
	Policies int    `json:"policies"`
	// Guarded says that isolated pods would stay so if the rules were flushed.
	Guarded bool `json:"guarded,omitempty"`
	// Drops counts from when the rules were installed, pods that have left included.
	Drops ruleset.Drops `json:"drops"`
	// Pods is sorted by name. It is empty while there are no rules.
	Pods []PodStatus `json:"pods,omitempty"`
	// Rules has the Deny rules of the ClusterNetworkPolicies that select a local pod.
	Rules []ruleset.RuleDrops `json:"rules,omitempty"`
}

// PodStatus is how policy stands for one interface of a local pod.
type PodStatus struct {
	// Namespace and Name are empty while the pod is not identified.
	Namespace string       `json:"namespace,omitempty"`
	Name      string       `json:"name,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
	// Waiting says why the pod has no verdict yet, and so isolated.
	Waiting string `json:"waiting,omitempty"`
	// Ingress and Egress name the policies that apply to the pod, a ClusterNetworkPolicy as TIER:NAME.
	Ingress []string `json:"ingress,omitempty"`
	Egress  []string `json:"egress,omitempty"`
	// Drops counts from when the pod or the agent started.
	Drops ruleset.Drops `json:"drops"`
}

// An Explanation is a verdict, with the mode that decides what comes of it.
type Explanation struct {
	policy.Verdict
	Mode string `json:"mode"`
}

// details adds the kernel's counters to the job's last result.
func (s *Subsystem) details() (Status, error) {
	last := s.last.Load()
	details := Status{Mode: string(s.mode), State: last.state, Policies: last.policies}
	if last.stale && (last.state == Idle || last.state == Active) {
		details.State = Stale
	}
	if !last.state.hasRules() {
		return details, nil
	}
	details.Guarded, _ = s.guard.State()
	total, each, err := ruleset.ReadDrops(s.env.Nftables, last.plan.Endpoints)
	rules, rulesErr := ruleset.ReadRuleDrops(s.env.Nftables, last.plan)
	details.Drops, details.Rules, err = total, rules, cmp.Or(err, rulesErr)
	for i, endpoint := range last.plan.Endpoints {
		details.Pods = append(details.Pods, PodStatus{
			Namespace: endpoint.Pod.Namespace, Name: endpoint.Pod.Name, Addresses: endpoint.Addresses, Waiting: endpoint.Waiting,
			Ingress: names(endpoint.Policies[policy.Ingress]), Egress: names(endpoint.Policies[policy.Egress]), Drops: each[i],
		})
	}
	for _, pod := range last.hidden {
		details.Pods = append(details.Pods, PodStatus{Namespace: pod.Namespace, Name: pod.Name, Addresses: pod.Addresses, Waiting: "its port cannot be identified"})
	}
	slices.SortStableFunc(details.Pods, func(a, b PodStatus) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return details, err
}

func names(policies []*policy.Policy) []string {
	var names []string
	for _, p := range policies {
		if p.Tier == policy.NetworkPolicyTier {
			names = append(names, p.Name)
		} else {
			names = append(names, p.Tier.String()+":"+p.Name)
		}
	}
	return names
}

// Status implements subsystem.Subsystem.
func (s *Subsystem) Status() (status.Report, error) {
	p, err := s.details()
	if err != nil {
		return status.Report{}, err
	}
	report, err := Section.Report(p)
	text := "policy\t" + p.Mode
	if p.State != "" {
		text += fmt.Sprintf(", %s, %d policies, %d packets denied", p.State, p.Policies, p.Drops.Ingress+p.Drops.Egress+p.Drops.Forged)
	}
	report.Rows, report.Info = []status.Row{{Text: text}}, map[string]string{"policy": p.Mode}
	report.Metrics = []status.Metric{
		status.Gauge("policies", "NetworkPolicies and ClusterNetworkPolicies in the cluster.", p.Policies),
		status.Bool("policy_stale", "1 while the rules may be behind the API server.", p.State == Stale),
	}
	report.Metrics = append(report.Metrics, s.namespaceDrops.metrics(p.Pods)...)
	for reason, packets := range map[string]uint64{"ingress": p.Drops.Ingress, "egress": p.Drops.Egress, "forged": p.Drops.Forged} {
		report.Metrics = append(report.Metrics, status.Counter("policy_drops", "Packets denied by policy, or in audit mode only counted.", packets, "reason", reason))
	}
	return report, err
}

// explain says whether a connection is allowed, and why.
func (s *Subsystem) explain(query policy.Query) (policy.Verdict, error) {
	if s.mode == model.Off {
		return policy.Unrestricted(query, "this agent runs with --network-policy=off")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.enforcer
	if e.state == Idle && e.cluster.Policies() == 0 {
		return policy.Unrestricted(query, "the cluster has no policies")
	}
	if e.state != Active || !e.complete {
		return policy.Verdict{}, errors.New("the agent has not listed policies, pods and namespaces yet; if this lasts, `twill status` says why")
	}
	connection, err := e.cluster.Resolve(query)
	if err != nil {
		return policy.Verdict{}, err
	}
	return e.decide(connection), nil
}

// decide adds to the cluster's verdict what only this node knows.
func (e *enforcer) decide(connection policy.Connection) policy.Verdict {
	fromNode := e.node.hasAddress(connection.Source)
	verdict := e.cluster.Explain(connection, fromNode)
	asSource, asDestination := connection, connection
	if asSource.Source = e.gatewayOf(connection.Source); asSource.Source.IsValid() {
		verdict.Egress = e.cluster.Explain(asSource, fromNode).Egress
	}
	if asDestination.Destination = e.gatewayOf(connection.Destination); asDestination.Destination.IsValid() {
		verdict.Ingress = e.cluster.Explain(asDestination, fromNode).Ingress
	}
	if e.nodeOpen && (e.node.isLocal(connection.Source) || asSource.Source.IsValid()) && e.node.hasAddress(connection.Destination) {
		verdict.Egress = policy.Decision{Allowed: true, Reason: "--allow-pod-to-node lets a pod reach its own node"}
	}
	verdict.Allowed = verdict.Egress.Allowed && verdict.Ingress.Allowed
	return verdict
}

// gatewayOf returns the address of the pod through which the node routes an address, if any.
func (e *enforcer) gatewayOf(addr netip.Addr) netip.Addr {
	for _, attachment := range e.attachments {
		if subnet.Networks(attachment.Routed).Contains(addr) {
			for _, own := range attachment.Addresses {
				if own.Is4() == addr.Is4() {
					return own
				}
			}
		}
	}
	return netip.Addr{}
}

// hasAddress reports whether an address is the node's own.
func (n node) hasAddress(addr netip.Addr) bool {
	return slices.ContainsFunc(n.host.Interfaces, func(link kernel.Interface) bool {
		return slices.ContainsFunc(link.Addresses, func(own netip.Prefix) bool { return own.Addr() == addr })
	})
}
