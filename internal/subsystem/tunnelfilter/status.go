package tunnelfilter

import (
	"context"
	"fmt"

	"twill/internal/status"
	"twill/internal/subsystem"
)

// Section is the filter's part of the status.
const Section = status.Section[Status]("tunnelFilter")

// Status is how the filter stands.
type Status struct {
	Mode string `json:"mode"`
	Drops
}

func (f *filter) Status() (status.Report, error) {
	drops, err := ReadDrops(f.conn)
	if err != nil {
		return status.Report{}, err
	}
	mode := string(f.mode)
	report, err := Section.Report(Status{mode, drops})
	report.Info = map[string]string{"tunnel_filter": mode}
	for reason, packets := range map[string]uint64{"stranger": drops.Strangers.Packets, "stranger_audited": drops.Audited.Packets, "pod": drops.Pods.Packets} {
		report.Metrics = append(report.Metrics, status.Counter("tunnel_drops", "Packets refused at the tunnel, or in audit mode only counted.", packets, "reason", reason))
	}
	if len(f.plan.tunnels) > 0 {
		text := fmt.Sprintf("tunnel filter\t%s, %d packets from strangers, %d from pods", mode, drops.Strangers.Packets+drops.Audited.Packets, drops.Pods.Packets)
		if len(drops.Senders) > 0 {
			text += fmt.Sprint("; most from ", drops.Senders[0].Addr)
		}
		report.Rows = []status.Row{{Text: text}}
	}
	return report, err
}

// Check finds no fault by itself: it explains why a peer's pings may be lost.
func (*filter) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	if found := Section.Of(node.Status); len(found.Senders) > 0 && found.Strangers.Packets > 0 {
		node.TunnelHint = fmt.Sprintf("this node drops tunnel packets from %s: if that is a peer behind NAT, add it to TunnelSources", found.Senders[0].Addr)
	}
	return nil
}
