package agent

import (
	"context"
	"maps"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"twill/internal/model"
	"twill/internal/status"
	"twill/subnet"
)

const (
	scrapeTimeout = 5 * time.Second
	maxScrapes    = 4
)

// metrics presents the agent's status to Prometheus.
type metrics struct {
	agent       *Agent
	convergence prometheus.Histogram
}

func newMetrics(a *Agent) *metrics {
	return &metrics{agent: a, convergence: prometheus.NewHistogram(prometheus.HistogramOpts{
		Name: "twill_convergence_seconds", Help: "Time to bring the node in line with a changed plan.",
		Buckets: prometheus.ExponentialBuckets(0.0005, 4, 8),
	})}
}

// handler serves the metrics, with the process's own.
func (m *metrics) handler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(m, m.convergence, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	// A compressor would cost more memory than the few kilobytes are worth.
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes, DisableCompression: true})
}

// Describe describes nothing, which leaves the set of metrics to Collect.
func (*metrics) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (m *metrics) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	s, reports, err := m.agent.status(ctx, status.Request{})
	if err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
		return
	}
	info := status.Gauge("info", "Always 1.", 1, "version", s.Version, "backend", s.Backend)
	samples := append(nodeMetrics(s), info)
	for _, report := range reports {
		maps.Copy(info.Labels, report.Info)
		samples = append(samples, report.Metrics...)
	}
	for _, sample := range samples {
		name, kind := "twill_"+sample.Name, prometheus.GaugeValue
		if sample.Counter {
			name, kind = name+"_total", prometheus.CounterValue
		}
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, sample.Help, nil, sample.Labels), kind, sample.Value)
	}
}

func nodeMetrics(s status.Status) []status.Metric {
	var samples []status.Metric
	for state, count := range s.PeerCounts {
		samples = append(samples, status.Gauge("peers", "Other nodes, once in each family.", count, "state", string(state)))
	}
	var repairs uint64
	for kind, count := range s.RepairTotals {
		repairs += count
		samples = append(samples, status.Counter("repairs_by_kind", "Things found wrong and put right, by kind.", count, "kind", kind))
	}
	for _, own := range s.Subnets {
		family := subnet.FamilyOf(own.Range.Addr()).String()
		samples = append(samples,
			status.Gauge("addresses_used", "Addresses that pods hold in the node's subnet.", own.Used, "family", family),
			status.Gauge("addresses", "Addresses for pods in the node's subnet.", own.Size, "family", family))
	}
	ownProblems := 0
	for _, problem := range s.Problems {
		if !model.IsPeerSubject(problem.Subject) {
			ownProblems++
		}
	}
	return append(samples,
		status.Gauge("windows_peers", "Peers that run Windows, and so no agent, once in each family.", s.WindowsPeers),
		status.Bool("ready", "Whether the node has converged.", s.Unready == ""),
		status.Gauge("problems", "Open problems, which `twill status` lists.", len(s.Problems)),
		status.Gauge("node_problems", "Open problems of this node's own, and not of a peer.", ownProblems),
		status.Counter("errors", "Problems that have come up.", s.ProblemsRaised),
		status.Counter("repairs", "Things found wrong and put right.", repairs))
}
