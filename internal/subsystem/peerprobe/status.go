package peerprobe

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"twill/internal/finding"
	"twill/internal/model"
	"twill/internal/probe"
	"twill/internal/status"
	"twill/subnet"
)

// Section is the probes' part of the status.
const Section = status.Section[Status]("peerProbes")

// Status is what the probes have found.
type Status struct {
	On bool `json:"on"`
	// Probed counts the peers of the last round, once in each family.
	Probed      int           `json:"probed"`
	Unreachable []Unreachable `json:"unreachable"`
}

// Unreachable is a peer that fails its probes in one family.
type Unreachable struct {
	Name    string        `json:"name"`
	Family  subnet.Family `json:"family"`
	Address netip.Addr    `json:"address"`
	Reason  probe.Kind    `json:"reason"`
	Since   time.Time     `json:"since"`
}

func compareKeys(a, b model.PeerKey) int {
	return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Family, b.Family))
}

func (p *prober) Status() (status.Report, error) {
	s := Status{On: !p.off, Probed: p.probed}
	var names []string
	counts := map[probe.Kind]int{probe.Blocked: 0, probe.Unrouted: 0, probe.BlackHole: 0, probe.Dead: 0}
	for _, key := range slices.SortedFunc(maps.Keys(p.failing), compareKeys) {
		if f := p.failing[key]; f.confirmed {
			s.Unreachable, names = append(s.Unreachable, Unreachable{key.Name, key.Family, f.address, f.fault.Kind, f.since}), append(names, key.Name)
			counts[f.fault.Kind]++
		}
	}
	report, err := Section.Report(s)
	text := "off"
	if s.On {
		text = fmt.Sprintf("%d probed, %d unreachable", s.Probed, len(s.Unreachable))
		for kind, count := range counts {
			report.Metrics = append(report.Metrics, status.Gauge("peers_unreachable", "Peers that fail this node's probes, once in each family.", count, "reason", string(kind)))
		}
	}
	if len(names) > 0 {
		text += ": " + finding.Some(slices.Compact(names))
	}
	report.Rows = []status.Row{{Text: "peer probes\t" + text}}
	return report, err
}
