package fastpath

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/control"
	"twill/internal/status"
)

// Section is the fast path's part of the status.
const Section = status.Section[Status]("fastPath")

// ReportEndpoint asks the agent for its fast path's status and flows.
var ReportEndpoint = control.Endpoint[struct{}, Report]("/fast-path")

// A Report is the fast path's status, with its flows.
type Report struct {
	Status
	Flows []Flow `json:"flows"`
}

// Status sums up the fast path. Its counters start at zero with each agent.
type Status struct {
	On bool `json:"on"`
	// Reason says why it is not on.
	Reason string `json:"reason,omitempty"`
	// Interfaces holds the underlay, the VXLAN devices, and the veths of pods that have been busy.
	Interfaces []Interface `json:"interfaces,omitempty"`
	// Packets and Bytes count what took the fast path, in either direction. A
	// large packet that the NIC cuts into segments is one.
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
	// Wrapped counts the other packets that the programs put in the tunnel, or took out of it.
	Wrapped uint64 `json:"wrapped"`
	// Admitted counts the flows that were let onto it.
	Admitted uint64 `json:"admitted"`
	// TableFull counts the times that a flow found no room.
	TableFull uint64 `json:"tableFull"`
}

// An Interface is one that should have the programs.
type Interface struct {
	Name string `json:"name"`
	// Obstacle says why it does not.
	Obstacle string `json:"obstacle,omitempty"`
}

// A Flow is one direction of a connection on the fast path.
type Flow struct {
	Protocol string `json:"protocol"`
	In       Leg    `json:"in"`
	Out      Leg    `json:"out"`
	Packets  uint64 `json:"packets"`
	Bytes    uint64 `json:"bytes"`
	// Idle is the time since its last packet.
	Idle time.Duration `json:"idleNanoseconds"`
}

// A Leg is how a flow's packets enter the node, or leave it.
type Leg struct {
	Interface   int            `json:"interface"`
	Source      netip.AddrPort `json:"source"`
	Destination netip.AddrPort `json:"destination"`
	// Peer is the other end of the tunnel, if they are in one.
	Peer netip.Addr `json:"peer,omitzero"`
}

// String is one line for people.
func (s Status) String() string {
	if !s.On {
		return "off: " + s.Reason
	}
	return fmt.Sprintf("on: %d flows admitted, %d packets and %d bytes carried, %d others wrapped or unwrapped", s.Admitted, s.Packets, s.Bytes, s.Wrapped)
}

// Status implements subsystem.Subsystem.
func (f *FastPath) Status() (status.Report, error) {
	s := f.summary()
	report, err := Section.Report(s)
	report.Rows = []status.Row{{Text: "fast path\t" + s.String()}}
	report.Metrics = []status.Metric{
		status.Bool("fast_path_on", "Whether the fast path is running.", s.On),
		status.Counter("fast_path_packets", "Packets that took the fast path.", s.Packets),
		status.Counter("fast_path_bytes", "Bytes that took the fast path.", s.Bytes),
		status.Counter("fast_path_wrapped", "Other packets that the fast path put in the tunnel, or took out of it.", s.Wrapped),
		status.Counter("fast_path_flows", "Flows admitted to the fast path.", s.Admitted),
		status.Counter("fast_path_table_full", "Times that a flow found no room on the fast path.", s.TableFull),
	}
	return report, err
}

// summary is cheap, and any goroutine may call it.
func (f *FastPath) summary() Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	s := Status{On: f.reason == "", Reason: f.reason, Interfaces: f.interfaces, Admitted: f.admitted.Load()}
	if programs := f.programs.Load(); programs != nil {
		totals := programs.totals()
		s.Packets, s.Bytes, s.Wrapped, s.TableFull = totals.Packets, totals.Bytes, totals.Wrapped, totals.TableFull
	}
	return s
}

// report lists the admitted flows, the largest first.
func (f *FastPath) report() (Report, error) {
	report := Report{Status: f.summary(), Flows: []Flow{}}
	programs := f.programs.Load()
	if programs == nil {
		return report, nil
	}
	now := uptime()
	err := programs.eachFlow(func(key *bpfFlowKey, flow *bpfFlow) {
		if flow.Admitted {
			report.Flows = append(report.Flows, describe(key, flow, now))
		}
	})
	slices.SortFunc(report.Flows, func(a, b Flow) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return report, err
}

func describe(key *bpfFlowKey, flow *bpfFlow, now time.Duration) Flow {
	raw, arrival, departure := key.Tuple, flow.Action.Arrival, flow.Action.Departure
	in, out := raw.decode(), departure.Tuple.decode()
	described := Flow{
		Protocol: "udp",
		In:       Leg{Interface: int(key.Ifindex), Source: in.Source, Destination: in.Dest},
		Out:      Leg{Interface: int(departure.Ifindex), Source: out.Source, Destination: out.Dest},
		Packets:  flow.Packets, Bytes: flow.Bytes, Idle: max(0, now-time.Duration(flow.Seen)),
	}
	if in.Protocol == unix.IPPROTO_TCP {
		described.Protocol = "tcp"
	}
	if arrival.Tunnelled {
		described.In.Peer = raw.addr(arrival.OuterSrc.Bytes)
	}
	if departure.Envelope.Tunnelled {
		described.Out.Peer = raw.addr(departure.Envelope.OuterDst.Bytes)
	}
	return described
}
