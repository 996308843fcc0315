package doctor

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/vishvananda/netlink"

	"twill/internal/model"
	"twill/internal/status"
	"twill/subnet"
)

// maxPeers keeps the pings' sequence numbers within 16 bits.
const maxPeers = 20000

// A path is the way to one peer's pods, with the pings that test it.
type path struct {
	status.Peer
	// tunnel is nil if the peer is reached by plain routing.
	tunnel *model.Tunnel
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
func (p *patient) checkPeers(ctx context.Context) status.Check {
	const check = "peers"
	peers := slices.DeleteFunc(slices.Clone(p.Peers), func(peer status.Peer) bool {
		return peer.State != status.Programmed || !peer.Address.IsValid()
	})
	if len(peers) == 0 {
		return status.Checked(check, "there are none")
	}
	if p.MaxPeers <= 0 {
		return status.Checked(check, "none was pinged")
	}
	all := len(peers)
	rand.Shuffle(all, func(i, j int) { peers[i], peers[j] = peers[j], peers[i] })
	peers = peers[:min(all, p.MaxPeers, maxPeers)]
	status.SortPeers(peers)

	var paths []path
	for _, peer := range peers {
		paths = append(paths, p.pathTo(peer))
	}
	return p.testPaths(ctx, check, fmt.Sprintf("%d of %d pinged, and all answer, at up to %d bytes", len(peers), all, p.MTU), paths...)
}
