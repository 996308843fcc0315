package backendset

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"twill/backend"
	"twill/internal/status"
)

// Progress is the section of the status about a change. It is absent outside one.
const Progress = status.Section[*Change]("backendChange")

// A Change says how far the node has come.
type Change struct {
	From []string `json:"from"`
	To   string   `json:"to"`
	// Offered says that the node has told its peers that it can receive by To.
	Offered bool `json:"offered"`
	// Moved counts the peers that use To in both directions, and Waiting lists the rest.
	Moved   int           `json:"moved"`
	Waiting []WaitingPeer `json:"waiting"`
}

// A WaitingPeer is one that keeps an old backend open.
type WaitingPeer struct {
	Name string `json:"name"`
	// Backend is the one by which this node sends, and Clear says that it doesn't encrypt.
	Backend string `json:"backend"`
	Clear   bool   `json:"clear"`
	Reason  string `json:"reason"`
}

// Status returns the reports of the backends, and one on any change.
func (s *Set) Status() (reports []status.Report, failure error) {
	report, failure := s.progress()
	reports = append(reports, report)
	if s.head != nil && len(s.head.mtu.waiting) > 0 {
		report, err := s.head.mtu.report()
		reports, failure = append(reports, report), cmp.Or(failure, err)
	}
	for _, b := range s.running {
		if stateful, ok := b.Backend.(backend.Stateful); ok {
			report, err := stateful.Status()
			reports, failure = append(reports, report), cmp.Or(failure, err)
		}
	}
	return reports, failure
}

func (s *Set) progress() (report status.Report, err error) {
	change := &Change{Waiting: []WaitingPeer{}}
	inClear := 0
	for name, p := range s.pairs {
		via := s.find(p.via)
		if via == nil || via.shared {
			continue // It is skipped, and reported as such, or making a change of its own.
		}
		if reason := s.waitsFor(name, p, via); reason == "" {
			change.Moved++
		} else {
			change.Waiting = append(change.Waiting, WaitingPeer{Name: name, Backend: via.format.String(), Clear: !via.encrypted, Reason: reason})
			inClear += last(!via.encrypted)
		}
	}
	if s.head != nil && (len(s.running) > 1 || s.head.spec.Interim) {
		slices.SortFunc(change.Waiting, func(a, b WaitingPeer) int { return cmp.Compare(a.Name, b.Name) })
		change.To, change.Offered = s.head.format.String(), s.head.ready
		for _, b := range s.running {
			if b != s.head {
				change.From = append(change.From, b.format.String())
			}
		}
		report, err = Progress.Report(change)
		report.Rows = change.rows(s.head.encrypted)
	}
	report.Metrics = []status.Metric{
		status.Gauge("backends", "Backends that run: more than one during a change.", len(s.running)),
		status.Gauge("backend_change_waiting_peers", "Peers that keep an old backend open.", len(change.Waiting)-inClear, "encrypted", "true"),
		status.Gauge("backend_change_waiting_peers", "Peers that keep an old backend open.", inClear, "encrypted", "false"),
	}
	return report, err
}

// waitsFor returns why a peer keeps an old backend open, or "" if it doesn't.
func (s *Set) waitsFor(name string, p *pair, via *instance) string {
	switch {
	case via == s.head && !p.applied:
		return "its new route is not in the kernel yet"
	case via == s.head && !slices.ContainsFunc(p.receivesBy, func(b *instance) bool { return b != s.head && !b.shared }):
		return ""
	case via == s.head:
		return "it still sends to some node by the old backend"
	case !s.head.ready:
		return "this node is not ready for the new backend"
	case p.next != nil:
		return "no handshake yet; see that " + p.next.ports() + " is open between the nodes"
	case s.offers[name] == nil:
		return "it runs Flannel or an older twill, or its agent is down"
	case slices.ContainsFunc(s.offers[name], func(o offer) bool { return o.Format == s.head.format && o.Role == roleTarget }):
		return "the new backend cannot reach it"
	default:
		return "it has not changed yet"
	}
}

func (b *instance) ports() string {
	var ports []string
	for _, tunnel := range b.plan.Tunnels {
		ports = append(ports, tunnel.String())
	}
	return strings.Join(slices.Compact(ports), " and ")
}

func (c *Change) rows(encrypting bool) []status.Row {
	rows := []status.Row{{Text: fmt.Sprintf("change\tfrom %s to %s: %d of %d peers moved",
		cmp.Or(strings.Join(c.From, " and "), "the old backend"), c.To, c.Moved, c.Moved+len(c.Waiting))}}
	for _, p := range c.Waiting {
		if p.Clear && encrypting {
			p.Backend += ", IN CLEAR"
		}
		rows = append(rows, status.Row{List: "Peers that the change waits for", Text: p.Name + "\t" + p.Backend + "\t" + p.Reason})
	}
	return rows
}
