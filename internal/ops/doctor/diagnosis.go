package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"twill/internal/firewall"
	"twill/internal/status"
)

const (
	// shownPeers is how many peers one fault names.
	shownPeers = 5
	// mtuSteps is how many sizes are tried at once in the search for a path's MTU.
	mtuSteps = 32
)

type ailment int

const (
	sound ailment = iota
	blackHole
	dead
	unrouted
	blocked
)

// A diagnosis is what is wrong with a path. Paths with the same one share a cure.
type diagnosis struct {
	ailment
	// tunnel is what is blocked.
	tunnel string
}

func (way path) diagnose(got answers) diagnosis {
	switch {
	case way.passes(got) && got.replied(way.full):
		return diagnosis{}
	case way.passes(got):
		return diagnosis{ailment: blackHole}
	case !got.replied(way.bare):
		return diagnosis{ailment: dead}
	case way.tunnel == nil:
		return diagnosis{ailment: unrouted}
	}
	return diagnosis{blocked, way.tunnel.String()}
}

// testPaths pings along each path, and gives one fault for each diagnosis,
// however many peers and families have it.
func (p *patient) testPaths(ctx context.Context, check, found string, paths ...path) status.Check {
	var pings []ping
	for _, way := range paths {
		pings = append(pings, way.small, way.full, way.bare)
	}
	got, err := pingAll(ctx, pings)
	if err != nil {
		return status.Failed(check, "%v", err)
	}
	var order []diagnosis
	ailing := map[diagnosis][]path{}
	for _, way := range paths {
		if d := way.diagnose(got); d.ailment != sound {
			if ailing[d] = append(ailing[d], way); len(ailing[d]) == 1 {
				order = append(order, d)
			}
		}
	}
	if len(order) == 0 {
		return status.Checked(check, found)
	}
	outcome := status.Check{Check: check}
	for _, d := range order {
		outcome.Faults = append(outcome.Faults, p.explain(ctx, d, ailing[d]))
		outcome.Peers = append(outcome.Peers, peersOf(ailing[d]))
	}
	return outcome
}

// explain gives a diagnosis in words, with its cure.
func (p *patient) explain(ctx context.Context, d diagnosis, paths []path) string {
	peers := peersOf(paths)
	who := strings.Join(peers[:min(len(peers), shownPeers)], ", ")
	if len(peers) > shownPeers {
		who += fmt.Sprintf(" and %d more", len(peers)-shownPeers)
	}
	switch d.ailment {
	case blackHole:
		lost, cure := paths[0].full, "raise the MTU of the network between the nodes, or lower the interfaces' or Backend.MTU"
		if largest := largestPing(ctx, lost); largest > 0 {
			cure += fmt.Sprintf(" by %d bytes", lost.size-largest)
		}
		return fmt.Sprintf("MTU black hole on the way to %s: small packets pass, and those of %d bytes are lost; %s", who, lost.size, cure)
	case dead:
		return fmt.Sprintf("no answer from %s, inside the overlay or outside it: the machine is down, cut off, or drops pings; "+
			"check it, and delete its Node if it is gone", who)
	case unrouted:
		return fmt.Sprintf("pings reach %s, but not the pod subnet there: the network between drops or cannot route pods' addresses; "+
			"turn off its source and destination checks, give its routers the route, or use the vxlan backend", who)
	default:
		text := fmt.Sprintf("pings reach %s, but not through the tunnel: %s is blocked between the nodes; "+
			"open it both ways in every firewall and security group, or if it is open, run `twill doctor` there", who, d.tunnel)
		if filter := firewall.Section.Of(p.Status); len(filter.Senders) > 0 && filter.Strangers.Packets > 0 {
			senders := filter.Senders
			text += fmt.Sprintf(" (this node drops tunnel packets from %s: if that is a peer behind NAT, add it to TunnelSources)", senders[0].Addr)
		}
		return text
	}
}

// peersOf names each peer once, with its addresses. The paths are sorted by peer.
func peersOf(paths []path) (peers []string) {
	var addresses []string
	for i, way := range paths {
		addresses = append(addresses, way.Address.String())
		if i+1 == len(paths) || paths[i+1].Name != way.Name {
			peers, addresses = append(peers, fmt.Sprintf("%s (%s)", way.Name, strings.Join(slices.Compact(addresses), ", "))), nil
		}
	}
	return peers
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
