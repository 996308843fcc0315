package fastpath

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/gaissmai/bart"
	"golang.org/x/sys/unix"

	"twill/internal/control"
	"twill/internal/linux/conntrack"
	"twill/internal/model"
	"twill/internal/status"
	"twill/subnet"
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
	// Limits says what a fast path that is on leaves to the slow path, and why.
	Limits []string `json:"limits,omitempty"`
	// Interfaces holds the underlay, the VXLAN devices, and the veths of pods that have been busy.
	Interfaces []Interface `json:"interfaces,omitempty"`
	// Packets and Bytes count what took the fast path, in either direction. A
	// large packet that the NIC cuts into segments is one.
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
	// Wrapped counts the other packets that the programs put in the tunnel, or took out of it.
	Wrapped uint64 `json:"wrapped"`
	// Admitted counts the flows that were let onto it for good. Short connections need no admission.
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
	for _, limit := range s.Limits {
		report.Rows = append(report.Rows, status.Row{Text: "\t" + limit})
	}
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
	reason := f.reason
	if reason == "" && f.limits.all != "" {
		reason = "standing aside, because " + f.limits.all
	}
	s := Status{On: reason == "", Reason: reason, Interfaces: f.interfaces, Admitted: f.counts.admitted.Load(), TableFull: f.counts.tableFull.Load()}
	if s.On {
		s.Limits = f.limits.partial()
	}
	if programs := f.programs.Load(); programs != nil {
		totals := programs.totals()
		s.Packets, s.Bytes, s.Wrapped = totals.Packets, totals.Bytes, totals.Wrapped
	}
	return s
}

// report lists the admitted flows, the largest first.
func (f *FastPath) report(ctx context.Context, inspect func(context.Context, func(*model.Pass)) error) (Report, error) {
	report := Report{Status: f.summary(), Flows: []Flow{}}
	programs := f.programs.Load()
	if programs == nil {
		return report, nil
	}
	tunnels := tunnelEnds{layout: f.currentLayout()}
	if err := inspect(ctx, tunnels.read); err != nil {
		return report, err
	}
	now := uptime()
	err := each(programs.Flows, func(key *bpfFlowKey, flow *bpfFlow) error {
		if flow.Action.Seal.Learned == 0 && flow.Packets == 0 {
			return nil // Only the other direction has been seen to pass.
		}
		in, out := key.Tuple.decode(), flow.To.decode()
		described := Flow{
			Protocol: "udp",
			In:       tunnels.leg(int(key.Ifindex), in, in.Source),
			Out:      tunnels.leg(int(flow.ReplyIfindex), out, out.Dest),
			Packets:  flow.Packets, Bytes: flow.Bytes, Idle: max(0, now-time.Duration(flow.Seen)),
		}
		if in.Protocol == unix.IPPROTO_TCP {
			described.Protocol = "tcp"
		}
		report.Flows = append(report.Flows, described)
		return nil
	})
	slices.SortFunc(report.Flows, func(a, b Flow) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return report, err
}

// tunnelEnds says where the tunnel leads. The programs' flows end at its device.
type tunnelEnds struct {
	layout
	peers bart.Table[netip.Addr]
}

func (t *tunnelEnds) read(pass *model.Pass) {
	if pass == nil {
		return
	}
	for key, peer := range pass.Peers {
		endpoint := peer.Lease.Endpoints[key.Family]
		t.peers.Insert(endpoint.Subnet, endpoint.PublicIP)
	}
}

func (t *tunnelEnds) leg(index int, tuple conntrack.Tuple, far netip.AddrPort) Leg {
	leg := Leg{Interface: index, Source: tuple.Source, Destination: tuple.Dest}
	if peer, found := t.peers.Lookup(far.Addr()); found && t.hasTunnel(index) {
		leg.Interface, leg.Peer = t.underlays[subnet.FamilyOf(far.Addr())], peer
	}
	return leg
}
