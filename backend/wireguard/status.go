package wireguard

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/backoff"
	"twill/internal/linux/kernel"
	"twill/internal/status"
	"twill/internal/subsystem"
)

// Handshakes is this backend's section of the status, oldest first.
const Handshakes = status.Section[[]Handshake]("handshakes")

// A Handshake is the last one with a peer on one device, as of the last audit.
type Handshake struct {
	Peer   string `json:"peer"`
	Device string `json:"device"`
	// Time is zero if there has been none.
	Time time.Time `json:"time,omitzero"`
}

func (w *wireGuard) Status() (status.Report, error) {
	handshakes := []Handshake{}
	for _, d := range slices.Compact(slices.Clone(w.devices[:])) {
		for _, p := range d.peers {
			handshakes = append(handshakes, Handshake{Peer: p.name, Device: d.name, Time: p.lastHandshake})
		}
	}
	slices.SortFunc(handshakes, func(a, b Handshake) int {
		return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Device, b.Device))
	})
	report, err := Handshakes.Report(handshakes)
	for _, h := range handshakes {
		age, seconds := "none", 0
		if !h.Time.IsZero() {
			age, seconds = time.Since(h.Time).Round(time.Second).String()+" ago", int(h.Time.Unix())
		}
		report.Rows = append(report.Rows, status.Row{List: "Last handshakes", Text: h.Peer + "\t" + h.Device + "\t" + age})
		report.Metrics = append(report.Metrics, status.Gauge("wireguard_last_handshake_timestamp_seconds",
			"When the last handshake with a peer was, or 0.", seconds, "peer", h.Peer, "device", h.Device))
	}
	return report, err
}

const (
	// maxProbes bounds the peers that doctor sends to, and handshakeWait its wait
	// for them, which covers one of WireGuard's retries.
	maxProbes     = 100
	handshakeWait = 6 * time.Second
	discardPort   = 9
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
		p.probe()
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

// probe sends an empty datagram into the device. A failure shows as no handshake.
func (p silentPeer) probe() {
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.BindToDevice(int(fd), p.device) })
	}}
	if conn, err := dialer.Dial("udp", netip.AddrPortFrom(p.subnet.Addr(), discardPort).String()); err == nil {
		_, _ = conn.Write(nil)
		_ = conn.Close()
	}
}
