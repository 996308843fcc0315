package lookup

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"twill/internal/finding"
)

// An End is one end of a connection.
type End struct {
	Addr netip.Addr `json:"address"`
	// Pod is NAMESPACE/NAME, and Node a Node's name. Either may be unknown.
	Pod  string `json:"pod,omitempty"`
	Node string `json:"node,omitempty"`
}

func (e End) String() string {
	if e.Pod == "" {
		return e.Addr.String()
	}
	return fmt.Sprintf("%s (%s)", e.Pod, e.Addr)
}

// A Target is where packets go.
type Target struct {
	End
	Port Port `json:"port"`
}

func (t Target) String() string { return fmt.Sprintf("%s %s", t.End, t.Port) }

// A Plan is what a Query comes to.
type Plan struct {
	Source End `json:"source"`
	// FromPodNetwork says that Source's address is in it.
	FromPodNetwork bool `json:"fromPodNetwork,omitempty"`
	// Service is NAMESPACE/NAME if the destination is one.
	Service string `json:"service,omitempty"`
	// Via is what is translated into Targets: a Service's address, a node port or a host
	// port. It has a Node if only that one translates it, and not the first that sees it.
	Via     *Target  `json:"via,omitempty"`
	Targets []Target `json:"targets"`
	// Masqueraded says that kube-proxy replaces the source as it translates.
	Masqueraded bool `json:"masqueraded,omitempty"`
	// LocalOnly says that externalTrafficPolicy keeps each node to its own endpoints.
	LocalOnly bool `json:"localOnly,omitempty"`
	// Fault says why the Service leads nowhere.
	Fault string `json:"fault,omitempty"`
	// Unknown says what the lookup could not find out.
	Unknown string `json:"unknown,omitempty"`
}

// Report says what the lookup found of a Service or a host port, as the first steps of a trace.
func (p Plan) Report() (report finding.Report) {
	const check = "service"
	switch {
	case p.Fault != "":
		report = append(report, finding.Check{Check: check, Faults: []string{p.Fault}})
	case p.Service != "" && len(p.Targets) > 0:
		report = append(report, finding.Check{Check: check, Found: fmt.Sprintf("%s leads to its endpoints (%d)", p.Service, len(p.Targets))})
	case p.Service == "" && p.Via != nil:
		report = append(report, finding.Check{Check: "host port", Found: fmt.Sprintf("%s leads to %s", p.Via, p.Targets[0])})
	}
	if p.Unknown != "" {
		report = append(report, finding.Check{Check: check, Unknown: p.Unknown})
	}
	return report
}

// Entry names the node that sends packets on to a target: the one that
// translates Via, or else the first that they reach.
func (p Plan) Entry(target Target) string {
	if p.Via != nil && p.Via.Node != "" {
		return p.Via.Node
	}
	return cmp.Or(p.Source.Node, target.Node)
}

// Detours reports whether packets leave the source's node before they are translated.
func (p Plan) Detours() bool {
	return p.Via != nil && p.Via.Node != "" && p.Source.Node != "" && p.Via.Node != p.Source.Node
}

// Sources returns the source address that the entry's filters see, and the one
// that the target's node sees. Where that depends on settings for masquerading,
// there are two, and the usual one is first. SourceOf returns the address from
// which a node sends to another address.
func (p Plan) Sources(target Target, toPodNetwork bool, sourceOf func(node string, to netip.Addr) netip.Addr) (atEntry, atTarget []netip.Addr) {
	own, entry := p.Source.Addr, p.Entry(target)
	// A node that is not known is taken to change nothing.
	replaced := cmp.Or(sourceOf(entry, target.Addr), own)
	switch atEntry = []netip.Addr{own}; {
	case p.Detours() && p.FromPodNetwork:
		atEntry = slices.Compact([]netip.Addr{cmp.Or(sourceOf(p.Source.Node, p.Via.Addr), own), own})
	case p.Via == nil && !p.FromPodNetwork && p.Source.Pod != "":
		atEntry = []netip.Addr{replaced} // A pod on the host's network sends from whichever address the route picks.
	}
	switch {
	case entry == target.Node:
		return atEntry, atEntry
	case p.Masqueraded:
		return atEntry, []netip.Addr{replaced}
	case p.FromPodNetwork && !toPodNetwork, !p.FromPodNetwork && p.Via != nil:
		return atEntry, slices.Compact([]netip.Addr{replaced, own})
	}
	return atEntry, atEntry
}
