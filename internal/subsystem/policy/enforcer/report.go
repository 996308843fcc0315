package enforcer

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"twill/internal/control"
	"twill/internal/linux/kernel"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
)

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
	// Drops counts from when the rules were installed, pods that have left included.
	Drops ruleset.Drops `json:"drops"`
	// Pods is sorted by name. It is empty while there are no rules.
	Pods []PodStatus `json:"pods,omitempty"`
}

// PodStatus is how policy stands for one interface of a local pod.
type PodStatus struct {
	// Namespace and Name are empty while the pod is not identified.
	Namespace string       `json:"namespace,omitempty"`
	Name      string       `json:"name,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
	// Waiting says why the pod is not judged yet, and so isolated.
	Waiting string `json:"waiting,omitempty"`
	// Ingress and Egress name the policies that isolate the pod.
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

// Status reads the kernel's counters. It leaves Mode to the caller.
func (e *Enforcer) Status() (Status, error) {
	status := Status{State: e.state, Policies: e.cluster.Policies()}
	if !e.Filtering() {
		return status, nil
	}
	total, each, err := ruleset.ReadDrops(e.Nftables, e.plan.Endpoints)
	status.Drops = total
	for i, endpoint := range e.plan.Endpoints {
		status.Pods = append(status.Pods, PodStatus{
			Namespace: endpoint.Pod.Namespace, Name: endpoint.Pod.Name, Addresses: endpoint.Addresses, Waiting: endpoint.Waiting,
			Ingress: names(endpoint.Policies[policy.Ingress]), Egress: names(endpoint.Policies[policy.Egress]), Drops: each[i],
		})
	}
	slices.SortStableFunc(status.Pods, func(a, b PodStatus) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name))
	})
	return status, err
}

func names(policies []*policy.Policy) []string {
	var names []string
	for _, p := range policies {
		names = append(names, p.Name)
	}
	return names
}

// Explain says whether a connection is allowed, and why. Host has the node's own addresses.
func (e *Enforcer) Explain(question policy.Query, host *kernel.Host) (policy.Verdict, error) {
	if e.state == Idle && e.cluster.Policies() == 0 {
		return policy.Unrestricted(question, "the cluster has no policies")
	}
	if e.state != Active || !e.complete {
		return policy.Verdict{}, errors.New("the agent has not listed policies, pods and namespaces yet; if this lasts, `twill status` says why")
	}
	connection, err := e.cluster.Resolve(question)
	if err != nil {
		return policy.Verdict{}, err
	}
	return e.cluster.Explain(connection, e.isOwn(connection.Source, host)), nil
}

func (e *Enforcer) isOwn(addr netip.Addr, host *kernel.Host) bool {
	return slices.ContainsFunc(host.Interfaces, func(link kernel.Interface) bool {
		return slices.ContainsFunc(link.Addresses, func(own netip.Prefix) bool { return own.Addr() == addr })
	})
}
