package ipsec

import (
	"context"
	"fmt"

	"twill/backend"
	"twill/internal/status"
	"twill/internal/subsystem"
)

func (b *ipsec) Status() (status.Report, error) {
	handshakes := []backend.Handshake{}
	for name, p := range b.peers {
		handshakes = append(handshakes, backend.Handshake{Peer: name, Device: deviceName, Time: p.session.handshake})
	}
	return backend.ReportHandshakes("ipsec", handshakes)
}

// Check names the peers with no session. The agent keeps one with each, traffic or not.
func (*ipsec) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	if _, runs := node.Host.Interface(deviceName); !runs || node.NoAgent != nil {
		return nil
	}
	var faults []string
	for _, h := range backend.Handshakes.Of(node.Status) {
		if h.Device == deviceName && h.Time.IsZero() {
			faults = append(faults, fmt.Sprintf("no handshake with %s; check that its agent is up, that UDP ports %d and %d are open, "+
				"and that both have the same Backend.PSK and ESPProposal; the agent's log has charon's reason", h.Peer, ikePort, natTraversalPort))
		}
	}
	return []status.Check{status.Checked("IPsec", "every peer has a session", faults...)}
}
