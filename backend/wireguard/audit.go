package wireguard

import (
	"net/netip"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
)

const (
	// repairKind is the journal's word for all that an audit repairs.
	repairKind = "wireguard"
	// sessionLife is how long the keys of one handshake are good for.
	sessionLife = 3 * time.Minute

	wrongAllowedIPs = "wrong allowed IPs"
)

// A fault is one way in which the kernel's device differs from the plan.
type fault struct {
	// peer is zero for the device's own settings.
	peer wgtypes.Key
	what string
}

// audit reads the device and rewrites only what differs, so that sessions go
// on. Unknown peers are removed once the plan is complete. Differences count as
// repairs if the device was right before.
func (d *device) audit(complete, wasRight bool) error {
	live, err := readDevice(d.name)
	if err != nil {
		return err
	}
	faults := d.compare(live, complete, time.Now())
	found := len(faults)
	if wasRight {
		faults = slices.DeleteFunc(faults, func(f fault) bool { return !d.journal.MayRepair(repairKind, d.object(f)) })
	}
	var settings, peers wgtypes.Config
	var rewritten []wgtypes.Key
	for _, f := range faults {
		if f.peer == (wgtypes.Key{}) {
			settings = wgtypes.Config{PrivateKey: &d.key.private, ListenPort: &d.port}
		} else {
			peers.Peers, rewritten = append(peers.Peers, d.peerConfig(f.peer, f.what == wrongAllowedIPs)), append(rewritten, f.peer)
		}
	}
	for _, config := range []wgtypes.Config{settings, peers} {
		if err := d.configure(config); err != nil {
			return err
		}
	}
	// A peer may still hold a session with a device that is gone, and would send into it
	// for 15 seconds. But a handshake that it refuses would hold up the next for 5.
	if d.keyPublished {
		if err := d.forceHandshakes(rewritten); err != nil {
			return err
		}
	}
	if wasRight {
		for _, f := range faults {
			d.journal.Repaired(repairKind, d.object(f), f.what)
		}
	}
	if len(faults) < found {
		return journal.ErrBackingOff
	}
	d.ticks = 0
	return nil
}

// forceHandshakes starts a handshake with each of these peers that has no session.
// Turning keepalives on is the one way to ask for one.
func (d *device) forceHandshakes(keys []wgtypes.Key) error {
	if d.keepalive != 0 {
		return nil
	}
	for _, keepalive := range []time.Duration{time.Hour, 0} {
		var config wgtypes.Config
		for _, key := range keys {
			if d.peers[key] != nil {
				config.Peers = append(config.Peers, wgtypes.PeerConfig{PublicKey: key, PersistentKeepaliveInterval: &keepalive})
			}
		}
		if err := d.configure(config); err != nil {
			return err
		}
	}
	return nil
}

func (d *device) object(f fault) string {
	if f.peer == (wgtypes.Key{}) {
		return d.name
	}
	return d.name + " peer " + f.peer.String()
}

func (d *device) compare(live *wgtypes.Device, complete bool, now time.Time) []fault {
	var faults []fault
	// The kernel clamps a private key, so only the public ones compare.
	if live.PublicKey != d.key.public || live.ListenPort != d.port {
		faults = append(faults, fault{what: "wrong key or port"})
	}
	present := make(map[wgtypes.Key]bool, len(live.Peers))
	for _, found := range live.Peers {
		present[found.PublicKey] = true
		if planned := d.peers[found.PublicKey]; planned != nil {
			planned.lastHandshake = found.LastHandshakeTime
			if what := d.comparePeer(planned, found, now); what != "" {
				faults = append(faults, fault{found.PublicKey, what})
			}
		} else if complete {
			faults = append(faults, fault{found.PublicKey, "not in the cluster"})
		}
	}
	for key := range d.peers {
		if !present[key] {
			faults = append(faults, fault{key, "missing"})
		}
	}
	return faults
}

func (d *device) comparePeer(planned *peer, found wgtypes.Peer, now time.Time) string {
	switch {
	case !planned.hasSubnets(found):
		return wrongAllowedIPs
	case !planned.acceptsEndpoint(found, now):
		return "wrong endpoint"
	case found.PresharedKey != d.presharedKey:
		return "wrong preshared key"
	case found.PersistentKeepaliveInterval != d.keepalive:
		return "wrong keepalive"
	}
	return ""
}

func (p *peer) hasSubnets(found wgtypes.Peer) bool {
	var subnets [2]netip.Prefix
	for _, allowed := range found.AllowedIPs {
		i := slices.Index(p.subnets[:], kernel.Prefix(&allowed))
		if i < 0 {
			return false
		}
		subnets[i] = p.subnets[i]
	}
	return subnets == p.subnets
}

// acceptsEndpoint tells roaming from damage. The kernel moves an endpoint to
// wherever a peer's packets come from, which is how it crosses NAT. So another
// endpoint stands if it came with packets, for as long as it has a session.
func (p *peer) acceptsEndpoint(found wgtypes.Peer, now time.Time) bool {
	if found.Endpoint == nil {
		return false
	}
	endpoint := netip.AddrPortFrom(kernel.Addr(found.Endpoint.IP), uint16(found.Endpoint.Port))
	roamed := (found.ReceiveBytes != p.received || endpoint == p.roamedTo) && now.Sub(found.LastHandshakeTime) < sessionLife
	p.received, p.roamedTo = found.ReceiveBytes, netip.AddrPort{}
	if roamed {
		p.roamedTo = endpoint
	}
	return roamed || endpoint == p.endpoint
}
