package doctor

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"twill/internal/finding"
	"twill/internal/probe"
	"twill/internal/status"
)

// checkPeers pings at most limit peers, picked at random.
func (n *nodeState) checkPeers(ctx context.Context, limit int) status.Check {
	const check = "peers"
	peers := slices.DeleteFunc(slices.Clone(n.Peers), func(peer status.Peer) bool {
		return peer.State != status.Programmed || !peer.Address.IsValid() || peer.Windows
	})
	if len(peers) == 0 {
		return status.Checked(check, "there are none to ping")
	}
	if limit <= 0 {
		return status.Checked(check, "none was pinged")
	}
	all := len(peers)
	rand.Shuffle(all, func(i, j int) { peers[i], peers[j] = peers[j], peers[i] })
	peers = peers[:min(all, limit, probe.MaxPaths)]
	status.SortPeers(peers)
	return n.testPeers(ctx, check, fmt.Sprintf("%d of %d pinged, and all answer, at up to %d bytes", len(peers), all, n.MTU), peers...)
}

// testPeers gives each fault once, however many peers and families have it.
// The peers are sorted by name.
func (n *nodeState) testPeers(ctx context.Context, check, found string, peers ...status.Peer) status.Check {
	overlay := probe.NewOverlay(n.Host, n.Tunnels, n.MTU)
	var paths []probe.Path
	for _, peer := range peers {
		paths = append(paths, overlay.PathTo(peer.Subnet, peer.Address))
	}
	faults, err := probe.Test(ctx, paths)
	if err != nil {
		return status.Failed(check, "%v", err)
	}
	affected := map[probe.Fault][]status.Peer{}
	for i, fault := range faults {
		affected[fault] = append(affected[fault], peers[i])
	}
	delete(affected, probe.Fault{})
	if len(affected) == 0 {
		return status.Checked(check, found)
	}
	result := status.Check{Check: check}
	for i, fault := range faults {
		if names := namesOf(affected[fault]); names != nil {
			result.Faults = append(result.Faults, fault.Describe(finding.Some(names))+n.detail(ctx, fault, paths[i]))
			result.Peers = append(result.Peers, names)
			delete(affected, fault)
		}
	}
	return result
}

// detail returns what doctor can add to the description of a fault.
func (n *nodeState) detail(ctx context.Context, fault probe.Fault, path probe.Path) string {
	if fault.Kind == probe.BlackHole {
		if mtu := path.MTU(ctx); mtu > 0 {
			return fmt.Sprintf(" by %d bytes", fault.Size-mtu)
		}
	}
	if fault.Kind == probe.Blocked && n.TunnelHint != "" {
		return " (" + n.TunnelHint + ")"
	}
	return ""
}

// namesOf names each peer once, with its addresses.
func namesOf(peers []status.Peer) (names []string) {
	var addresses []string
	for i, peer := range peers {
		addresses = append(addresses, peer.Address.String())
		if i+1 == len(peers) || peers[i+1].Name != peer.Name {
			names, addresses = append(names, fmt.Sprintf("%s (%s)", peer.Name, strings.Join(slices.Compact(addresses), ", "))), nil
		}
	}
	return names
}
