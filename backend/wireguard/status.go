package wireguard

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"twill/backend"
	"twill/internal/backoff"
	"twill/internal/linux/kernel"
	"twill/internal/status"
	"twill/internal/subsystem"
)

// Status has the handshakes as of the last audit.
func (w *wireGuard) Status() (status.Report, error) {
	handshakes := []backend.Handshake{}
	for _, d := range slices.Compact(slices.Clone(w.devices[:])) {
		for _, p := range d.peers {
			handshakes = append(handshakes, backend.Handshake{Peer: p.name, Device: d.name, Time: p.lastHandshake})
		}
	}
	return backend.ReportHandshakes("wireguard", handshakes)
}

const (
	// maxProbes bounds the peers that doctor sends to, and handshakeWait its wait
	// for them, which covers one of WireGuard's retries.
	maxProbes     = 100
	handshakeWait = 6 * time.Second
)

// Check names the peers with no session. An idle pair has none either, so it
// first sends each of them a datagram, which starts a handshake.
func (*wireGuard) Check(ctx context.Context, node *subsystem.Examination) []status.Check {
	const check = "WireGuard"
	var devices []string
	for _, link := range node.Host.Interfaces {
		if link.Link.Type() == "wireguard" && link.Link.Attrs().Alias == kernel.OwnAlias() {
			devices = append(devices, link.Name)
		}
	}
	if len(devices) == 0 {
		return nil
	}
	silent, err := withoutSession(devices)
	silent = silent[:min(len(silent), maxProbes)]
	for _, p := range silent {
		backend.Probe(p.device, p.subnet, 0)
	}
	ctx, cancel := context.WithTimeout(ctx, handshakeWait)
	defer cancel()
	for len(silent) > 0 && err == nil && ctx.Err() == nil {
		backoff.Sleep(ctx, 200*time.Millisecond)
		var still []silentPeer
		still, err = withoutSession(devices)
		silent = slices.DeleteFunc(silent, func(p silentPeer) bool { return !slices.Contains(still, p) })
	}
	if err != nil {
		return []status.Check{status.Failed(check, "cannot read the devices: %v", err)}
	}
	var faults []string
	for _, p := range silent {
		name := "the node with " + p.subnet.String()
		if i := slices.IndexFunc(node.Peers, func(known status.Peer) bool { return known.Subnet == p.subnet }); i >= 0 {
			name = node.Peers[i].Name
		}
		faults = append(faults, fmt.Sprintf("no handshake with %s at %s on %s; check that the node is up, that this UDP port is open, and that both have the same Backend.PSK",
			name, p.endpoint, p.device))
	}
	return []status.Check{status.Checked(check, "every peer that was tried has a session", faults...)}
}

// A silentPeer has had no handshake within the life of a session.
type silentPeer struct {
	device, endpoint string
	subnet           netip.Prefix
}

func withoutSession(devices []string) (silent []silentPeer, err error) {
	for _, name := range devices {
		live, err := readDevice(name)
		if err != nil {
			return nil, err
		}
		for _, p := range live.Peers {
			if len(p.AllowedIPs) > 0 && time.Since(p.LastHandshakeTime) > sessionLife {
				silent = append(silent, silentPeer{name, p.Endpoint.String(), kernel.Prefix(&p.AllowedIPs[0])})
			}
		}
	}
	return silent, nil
}
