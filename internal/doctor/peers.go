package doctor

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/vishvananda/netlink"

	"twill/backend"
	"twill/internal/status"
	"twill/subnet"
)

const (
	// maxPeers keeps the pings' sequence numbers within 16 bits.
	maxPeers = 20000
	// mtuSteps is how many sizes are tried at once in the search for a path's MTU.
	mtuSteps = 32
)

// A path is the way to one peer's pods, with the pings that test it.
type path struct {
	status.Peer
	// tunnel is nil if the peer is reached by plain routing.
	tunnel *backend.Tunnel
	// small and full go the way of pods' packets, and bare to the node itself.
	small, full, bare ping
}

func (p *patient) pathTo(peer status.Peer) path {
	// A tunnel device holds its subnet's first address. Without one there is
	// only the pods' gateway, which a node that has had no pod lacks.
	inner := subnet.Gateway(peer.Subnet).Addr()
	way := path{Peer: peer, bare: ping{peer.Address, smallPing}}
	if routes, err := netlink.RouteGet(inner.AsSlice()); err == nil {
		for i, tunnel := range p.Tunnels {
			if device, _ := p.host.Interface(tunnel.Device); device.Index == routes[0].LinkIndex {
				way.tunnel, inner = &p.Tunnels[i], peer.Subnet.Addr()
			}
		}
	}
	way.small, way.full = ping{inner, smallPing}, ping{inner, p.MTU}
	if way.tunnel == nil {
		way.full.to = peer.Address
	}
	return way
}

// passes reports whether small packets get to the peer and back. Its word that
// the gateway is unreachable shows that as well as a reply would.
func (way path) passes(got answers) bool {
	return got.replied(way.small) || way.tunnel == nil && got[way.small] == way.Address
}

// checkPeers tells a blocked tunnel from an MTU black hole from a dead peer.
func (p *patient) checkPeers(ctx context.Context) Result {
	const check = "peers"
	peers := slices.DeleteFunc(slices.Clone(p.Peers), func(peer status.Peer) bool {
		return peer.State != status.Programmed || !peer.Address.IsValid()
	})
	if len(peers) == 0 {
		return result(check, "there are none")
	}
	if p.MaxPeers <= 0 {
		return result(check, "none was pinged")
	}
	all := len(peers)
	rand.Shuffle(all, func(i, j int) { peers[i], peers[j] = peers[j], peers[i] })
	peers = peers[:min(all, p.MaxPeers, maxPeers)]
	status.SortPeers(peers)

	var paths []path
	var pings []ping
	for _, peer := range peers {
		way := p.pathTo(peer)
		paths, pings = append(paths, way), append(pings, way.small, way.full, way.bare)
	}
	got, err := pingAll(ctx, pings)
	if err != nil {
		return fault(check, "%v", err)
	}
	var faults []string
	for _, way := range paths {
		if diagnosis := p.diagnose(ctx, way, got, len(faults) == 0); diagnosis != "" {
			faults = append(faults, diagnosis)
		}
	}
	return result(check, fmt.Sprintf("%d of %d pinged, and all answer, at up to %d bytes", len(peers), all, p.MTU), faults...)
}

// diagnose returns what is wrong with a path, or "". With measure, it takes the
// time to find a black hole's MTU.
func (p *patient) diagnose(ctx context.Context, way path, got answers, measure bool) string {
	switch {
	case way.passes(got) && got.replied(way.full):
		return ""
	case way.passes(got):
		cure := "raise the MTU of the network between the nodes, or lower the interfaces' or Backend.MTU"
		if measure {
			if largest := largestPing(ctx, way.full); largest > 0 {
				cure += fmt.Sprintf(" by %d bytes", way.full.size-largest)
			}
		}
		return fmt.Sprintf("MTU black hole on the way to %s (%s): small packets pass, and those of %d bytes are lost; %s", way.Name, way.Family, way.full.size, cure)
	case !got.replied(way.bare):
		return fmt.Sprintf("%s does not answer at %s, inside the overlay or outside it: it is down, cut off, or drops pings; "+
			"check the machine, and delete its Node if it is gone", way.Name, way.Address)
	case way.tunnel == nil:
		return fmt.Sprintf("%s answers at %s, but not for its subnet %s: the network between drops or cannot route pods' addresses; "+
			"turn off its source and destination checks, give its routers the route, or use the vxlan backend", way.Name, way.Address, way.Subnet)
	}
	diagnosis := fmt.Sprintf("%s answers at %s, but not through the tunnel: %s is blocked between the nodes; "+
		"open it both ways in every firewall and security group, or if it is open, run `twill doctor` on %[1]s", way.Name, way.Address, way.tunnel)
	if senders := p.TunnelFilter.Senders; len(senders) > 0 && p.TunnelFilter.Strangers.Packets > 0 {
		diagnosis += fmt.Sprintf(" (this node drops tunnel packets from %s: if that is %s behind NAT, add it to TunnelSources)", senders[0].Addr, way.Name)
	}
	return diagnosis
}

// largestPing returns the size of the largest ping that gets a reply, given one
// that gets none, or 0 if it cannot tell.
func largestPing(ctx context.Context, lost ping) int {
	passes, fails := smallPing, lost.size
	for fails-passes > 1 {
		var pings []ping
		step := (fails - passes + mtuSteps - 1) / mtuSteps
		for size := passes + step; size < fails; size += step {
			pings = append(pings, ping{lost.to, size})
		}
		got, err := pingAll(ctx, pings)
		if err != nil {
			return 0
		}
		for _, p := range pings {
			if got.replied(p) {
				passes = p.size
			}
		}
		fails = min(fails, passes+step)
	}
	return passes
}
