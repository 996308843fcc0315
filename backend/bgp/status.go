package bgp

import (
	"context"
	"fmt"
	"net/netip"

	"twill/internal/status"
	"twill/internal/subsystem"
)

// Sessions is this backend's section of the status.
const Sessions = status.Section[[]Session]("sessions")

// A Session is the state of the exchange with one router.
type Session struct {
	Address netip.Addr `json:"address"`
	ASN     uint32     `json:"asn"`
	// State is the protocol's word for it, and Up says that it is established.
	State string `json:"state"`
	Up    bool   `json:"up"`
	// Accepted counts the routes taken from the router.
	Accepted int `json:"accepted"`
}

func (b *bgp) Status() (status.Report, error) {
	current := b.latest.Load()
	if current == nil || len(current.setup.routers) == 0 {
		return status.Report{}, nil
	}
	sessions := current.sessions()
	report, err := Sessions.Report(sessions)
	for _, s := range sessions {
		router := s.Address.String()
		report.Rows = append(report.Rows, status.Row{List: "BGP sessions", Text: fmt.Sprintf("%s\tAS %d\t%s\t%d routes", router, s.ASN, s.State, s.Accepted)})
		report.Metrics = append(report.Metrics,
			status.Bool("bgp_session_up", "Whether the session with a router is established.", s.Up, "router", router),
			status.Gauge("bgp_routes_accepted", "Routes taken from a router.", s.Accepted, "router", router))
	}
	return report, err
}

func (*bgp) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	sessions := Sessions.Of(node.Status)
	if len(sessions) == 0 {
		return nil
	}
	var faults []string
	for _, s := range sessions {
		if !s.Up {
			faults = append(faults, fmt.Sprintf("the session with %s (AS %d) is %s; check the router's neighbor entry for this node, "+
				"both AS numbers, the password, and that TCP port 179 is open", s.Address, s.ASN, s.State))
		}
	}
	return []status.Check{status.Checked("BGP", "every session is established", faults...)}
}
