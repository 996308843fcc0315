// Package metrics presents the agent's status to Prometheus. No label's values
// grow with the cluster: `twill status` has the names.
package metrics

import (
	"context"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"twill/internal/status"
	"twill/subnet"
)

const (
	scrapeTimeout = 5 * time.Second
	maxScrapes    = 4
)

// Metrics is a prometheus.Collector.
type Metrics struct {
	read        func(context.Context) (status.Status, error)
	convergence prometheus.Histogram
}

// New returns metrics that call read on each scrape.
func New(read func(context.Context) (status.Status, error)) *Metrics {
	return &Metrics{read: read, convergence: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "twill_convergence_seconds", Help: "Time to bring the node in line with a changed plan.",
		Buckets: prometheus.ExponentialBuckets(0.0005, 4, 8),
	})}
}

// ObserveConvergence records a pass that had a change to apply.
func (m *Metrics) ObserveConvergence(took time.Duration) { m.convergence.Observe(took.Seconds()) }

// Handler serves the metrics, with the process's own.
func (m *Metrics) Handler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(m, m.convergence, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	// A compressor would cost more memory than the few kilobytes are worth.
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, DisableCompression: true})
}

// Describe describes nothing, which leaves the set of metrics to Collect.
func (*Metrics) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	s, err := m.read(ctx)
	if err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
		return
	}
	type labels = prometheus.Labels
	emit := func(kind prometheus.ValueType, name, help string, value float64, l labels) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("twill_"+name, help, nil, l), kind, value)
	}
	gauge := func(name, help string, value int, l labels) {
		emit(prometheus.GaugeValue, name, help, float64(value), l)
	}
	counter := func(name, help string, value uint64, l labels) {
		emit(prometheus.CounterValue, name+"_total", help, float64(value), l)
	}

	gauge("info", "Always 1.", 1, labels{"version": s.Version, "backend": s.Backend, "policy": s.Policy.Mode, "tunnel_filter": s.TunnelFilter.Mode})
	gauge("ready", "Whether the node has converged.", oneIf(s.Unready == ""), nil)
	gauge("problems", "Open problems, which `twill status` lists.", len(s.Problems), nil)
	counter("errors", "Problems that have come up.", s.ProblemsRaised, nil)
	for state, count := range s.PeerCounts {
		gauge("peers", "Other nodes, once in each family.", count, labels{"state": string(state)})
	}
	var repairs uint64
	for kind, count := range s.RepairTotals {
		repairs += count
		counter("repairs_by_kind", "Things found wrong and put right, by kind.", count, labels{"kind": kind})
	}
	counter("repairs", "Things found wrong and put right.", repairs, nil)
	for _, own := range s.Subnets {
		family := labels{"family": subnet.FamilyOf(own.Range.Addr()).String()}
		gauge("addresses_used", "Addresses that pods hold in the node's subnet.", own.Used, family)
		gauge("addresses", "Addresses for pods in the node's subnet.", own.Size, family)
	}
	for reason, packets := range map[string]uint64{
		"stranger": s.TunnelFilter.Strangers.Packets, "stranger_audited": s.TunnelFilter.Audited.Packets, "pod": s.TunnelFilter.Pods.Packets,
	} {
		counter("tunnel_drops", "Packets refused at the tunnel, or in audit mode only counted.", packets, labels{"reason": reason})
	}
	gauge("policies", "NetworkPolicies in the cluster.", s.Policy.Policies, nil)
	for reason, packets := range map[string]uint64{"ingress": s.Policy.Drops.Ingress, "egress": s.Policy.Drops.Egress, "forged": s.Policy.Drops.Forged} {
		counter("policy_drops", "Packets denied by policy, or in audit mode only counted.", packets, labels{"reason": reason})
	}
	gauge("fast_path_on", "Whether the fast path is running.", oneIf(s.FastPath.On), nil)
	counter("fast_path_packets", "Packets that took the fast path.", s.FastPath.Packets, nil)
	counter("fast_path_bytes", "Bytes that took the fast path.", s.FastPath.Bytes, nil)
	counter("fast_path_wrapped", "Other packets that the fast path put in the tunnel, or took out of it.", s.FastPath.Wrapped, nil)
	counter("fast_path_flows", "Flows admitted to the fast path.", s.FastPath.Admitted, nil)
	counter("fast_path_table_full", "Times that a flow found no room on the fast path.", s.FastPath.TableFull, nil)
	for _, session := range s.Sessions {
		router := labels{"router": session.Address.String()}
		gauge("bgp_session_up", "Whether the session with a router is established.", oneIf(session.Up), router)
		gauge("bgp_routes_accepted", "Routes taken from a router.", session.Accepted, router)
	}
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
