package enforcer

import (
	"maps"
	"net/netip"
	"slices"

	"twill/internal/status"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
)

// Identify implements recorder.Enforcer.
func (s *Subsystem) Identify(addr netip.Addr) *policy.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.enforcer != nil {
		if owners := s.enforcer.cluster.Owners(addr); len(owners) == 1 {
			return owners[0]
		}
	}
	return nil
}

// Decide implements recorder.Enforcer.
func (s *Subsystem) Decide(connection policy.Connection) (verdict policy.Verdict, domain string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	decision := policy.Decision{Allowed: true}
	switch e := s.enforcer; {
	case e == nil || e.state == Idle:
	case e.state == Active && e.complete:
		return e.decide(connection), e.cluster.NameOf(connection.Source, connection.Destination)
	default:
		decision = policy.Decision{Reason: "the agent has not listed the policies yet"}
	}
	return policy.Verdict{Allowed: decision.Allowed, Egress: decision, Ingress: decision}, ""
}

// Denied implements recorder.Enforcer.
func (s *Subsystem) Denied() uint64 {
	total, _ := ruleset.ReadTotal(s.env.Nftables) // What cannot be read counts as none.
	return total.Ingress + total.Egress
}

// namespaceDrops adds up the pods' counters, so that a namespace's total does not
// fall when one of its pods leaves. It belongs to the loop.
type namespaceDrops struct {
	last   map[netip.Addr]PodStatus
	totals map[string]ruleset.Drops
}

// metrics has only the namespaces of the node's pods.
func (n *namespaceDrops) metrics(pods []PodStatus) (metrics []status.Metric) {
	last, totals := map[netip.Addr]PodStatus{}, map[string]ruleset.Drops{}
	for _, pod := range pods {
		if pod.Name == "" {
			continue
		}
		total, counted := totals[pod.Namespace]
		if !counted {
			total = n.totals[pod.Namespace]
		}
		// The kernel's counters start again when the table is repaired.
		before := n.last[pod.Addresses[0]]
		if before.Name != pod.Name || before.Namespace != pod.Namespace || pod.Drops.Ingress < before.Drops.Ingress || pod.Drops.Egress < before.Drops.Egress {
			before = PodStatus{}
		}
		total.Ingress += pod.Drops.Ingress - before.Drops.Ingress
		total.Egress += pod.Drops.Egress - before.Drops.Egress
		last[pod.Addresses[0]], totals[pod.Namespace] = pod, total
	}
	n.last, n.totals = last, totals
	for _, namespace := range slices.Sorted(maps.Keys(totals)) {
		for direction, packets := range [...]uint64{policy.Ingress: totals[namespace].Ingress, policy.Egress: totals[namespace].Egress} {
			metrics = append(metrics, status.Counter("policy_namespace_drops", "Packets denied by policy, by the namespace of the local pod.",
				packets, "namespace", namespace, "direction", policy.Direction(direction).String()))
		}
	}
	return metrics
}
