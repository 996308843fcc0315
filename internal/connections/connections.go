// Package connections describes who talks to whom, and turns that into a table, a
// picture or NetworkPolicies. It builds on any system.
package connections

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Kind is what an End is.
type Kind string

// The kinds.
const (
	Pod     Kind = "pod"
	Node    Kind = "node"
	Address Kind = "address"
)

// An End is the client or the server of a connection.
type End struct {
	Kind    Kind       `json:"kind"`
	Address netip.Addr `json:"address"`
	// Name is that of a pod or node, or the domain name by which a pod found an address.
	Name string `json:"name,omitempty"`
	// The rest is only for a pod. Workload is like Deployment/web.
	Namespace string `json:"namespace,omitempty"`
	Workload  string `json:"workload,omitempty"`
	Node      string `json:"node,omitempty"`
	// Selector, if it was asked for, has the fewest lasting labels that pick out
	// the workload. Ambiguous says that they also match another.
	Selector  map[string]string `json:"selector,omitempty"`
	Ambiguous bool              `json:"ambiguous,omitempty"`
}

func (e End) String() string {
	switch {
	case e.Kind == Pod:
		return e.Namespace + "/" + e.Name
	case e.Kind == Node:
		return "node " + e.Name
	case e.Name != "":
		return fmt.Sprintf("%s (%s)", e.Name, e.Address)
	}
	return e.Address.String()
}

// A Verdict is what policy made of a connection.
type Verdict string

// The verdicts. Audited is denied by a policy, but let through by a node that only audits.
const (
	Allowed Verdict = "allowed"
	Denied  Verdict = "denied"
	Audited Verdict = "audited"
)

// A Connection stands for all those from one end to one port of another.
type Connection struct {
	Source      End `json:"source"`
	Destination End `json:"destination"`
	// Service is what the source asked for, if that was translated: NAMESPACE/NAME:PORT, or an address and port.
	Service string `json:"service,omitempty"`
	// Protocol is TCP, UDP, SCTP, ICMP or a number. Port is the destination's own.
	Protocol string  `json:"protocol"`
	Port     uint16  `json:"port,omitempty"`
	Verdict  Verdict `json:"verdict"`
	// Policies holds those that decided, a ClusterNetworkPolicy as TIER:NAME. Rules holds
	// those of their rules that matched, and Reason explains a denial.
	Policies []string `json:"policies,omitempty"`
	Rules    []string `json:"rules,omitempty"`
	Reason   string   `json:"reason,omitempty"`
	// Count is of connections or, for a denial that a node recorded, of packets.
	Count uint64    `json:"count"`
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
}

// PortName is like 80/TCP, or ICMP.
func (c *Connection) PortName() string {
	if c.Port == 0 {
		return c.Protocol
	}
	return strconv.Itoa(int(c.Port)) + "/" + c.Protocol
}

// A Filter selects connections. What is zero selects all.
type Filter struct {
	Namespace string `json:"namespace,omitempty"`
	Pod       string `json:"pod,omitempty"`
	Port      uint16 `json:"port,omitempty"`
}

// Matches reports whether either end is such a pod, and the port is the destination's or its Service's.
func (f Filter) Matches(c *Connection) bool {
	matches := func(e End) bool {
		return f.Namespace+f.Pod == "" || e.Kind == Pod && cmp.Or(f.Namespace, e.Namespace) == e.Namespace && cmp.Or(f.Pod, e.Name) == e.Name
	}
	return (matches(c.Source) || matches(c.Destination)) &&
		(f.Port == 0 || f.Port == c.Port || strings.HasSuffix(c.Service, ":"+strconv.Itoa(int(f.Port))))
}

// A Query says which connections to report.
type Query struct {
	Filter
	// Denied leaves out the allowed ones.
	Denied bool `json:"denied,omitempty"`
	// Follow reports new connections too: for Duration or, without one, until the asker leaves.
	Follow   bool          `json:"follow,omitempty"`
	Duration time.Duration `json:"duration,omitempty"`
	// Watch says that the asker prints each report as it comes.
	Watch bool `json:"-"`
	// Selectors gives each pod the selector of its workload.
	Selectors bool `json:"selectors,omitempty"`
}

// A Report is what one node saw, or several.
type Report struct {
	Nodes       []string     `json:"nodes"`
	Connections []Connection `json:"connections"`
	// Notes say what is missing from it.
	Notes []string `json:"notes,omitempty"`
}

// The limits of a Table. One source can't fill it.
const (
	maxRows       = 200_000
	maxSourceRows = 20_000
)

type key struct {
	source, destination        netip.Addr
	sourcePod, destinationPod  string
	service, protocol, verdict string
	port                       uint16
}

func keyOf(c Connection) key {
	return key{c.Source.Address, c.Destination.Address, podName(c.Source), podName(c.Destination), c.Service, c.Protocol, string(c.Verdict), c.Port}
}

func podName(e End) string {
	if e.Kind != Pod {
		return ""
	}
	return e.String()
}

// A Table gathers reports. The zero value is empty.
type Table struct {
	report   Report
	rows     map[key]int
	bySource map[netip.Addr]int
}

// Add adds the next report from a node, whose counts are new.
func (t *Table) Add(r Report) { t.add(r, func(a, b uint64) uint64 { return a + b }) }

// Merge joins reports of the same time. A connection that two of them saw counts once.
func Merge(reports ...Report) Report {
	// Only the client's node knows the Service. The server's node takes the same connections for direct ones.
	translated := map[key]uint64{}
	for _, r := range reports {
		for _, c := range r.Connections {
			if k := keyOf(c); c.Service != "" && slices.Contains(r.Nodes, c.Source.Node) {
				k.service = ""
				translated[k] += c.Count
			}
		}
	}
	var t Table
	for _, r := range reports {
		direct := make([]Connection, 0, len(r.Connections))
		for _, c := range r.Connections {
			if !slices.Contains(r.Nodes, c.Source.Node) {
				c.Count -= min(c.Count, translated[keyOf(c)])
			}
			if c.Count > 0 {
				direct = append(direct, c)
			}
		}
		r.Connections = direct
		t.add(r, func(a, b uint64) uint64 { return max(a, b) })
	}
	return t.Report()
}

func (t *Table) add(r Report, join func(a, b uint64) uint64) {
	if t.rows == nil {
		t.rows, t.bySource = map[key]int{}, map[netip.Addr]int{}
	}
	t.report.Nodes = appendNew(t.report.Nodes, r.Nodes...)
	t.report.Notes = appendNew(t.report.Notes, r.Notes...)
	for _, c := range r.Connections {
		k := keyOf(c)
		i, found := t.rows[k]
		switch {
		case found:
			row := &t.report.Connections[i]
			row.Count = join(row.Count, c.Count)
			if c.First.Before(row.First) {
				row.First = c.First
			}
			if c.Last.After(row.Last) {
				row.Last, row.Policies, row.Rules, row.Reason = c.Last, c.Policies, c.Rules, c.Reason
			}
		case t.bySource[k.source] == maxSourceRows:
			t.report.Notes = appendNew(t.report.Notes, fmt.Sprintf("the table is full for %s, which has %d rows", c.Source, maxSourceRows))
		case len(t.rows) == maxRows:
			t.report.Notes = appendNew(t.report.Notes, fmt.Sprintf("the table is full at %d rows; use a filter", maxRows))
		default:
			t.rows[k] = len(t.report.Connections)
			t.bySource[k.source]++
			t.report.Connections = append(t.report.Connections, c)
		}
	}
}

func appendNew(list []string, more ...string) []string {
	for _, text := range more {
		if !slices.Contains(list, text) {
			list = append(list, text)
		}
	}
	return list
}

// Report returns all that was added, with what was not allowed first.
func (t *Table) Report() Report {
	r := t.report
	r.Connections = append([]Connection{}, r.Connections...)
	slices.SortFunc(r.Connections, func(a, b Connection) int {
		if a.Verdict != b.Verdict {
			return cmp.Compare(b.Verdict, a.Verdict)
		}
		return cmp.Or(cmp.Compare(a.Source.String(), b.Source.String()), cmp.Compare(a.Destination.String(), b.Destination.String()),
			cmp.Compare(a.Port, b.Port), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Service, b.Service), a.Source.Address.Compare(b.Source.Address))
	})
	return r
}
