// Package probe tests the way to other nodes' pods with pings, which the
// kernel of any Linux node answers, whether it runs twill or Flannel. It tells
// a blocked tunnel from an MTU black hole from a dead peer.
package probe

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

// MaxPaths keeps the pings' sequence numbers within 16 bits.
const MaxPaths = 20000

// A Kind is one way in which a path fails.
type Kind string

// The kinds of fault.
const (
	// Blocked is a peer that answers at its own address, but not through the tunnel.
	Blocked Kind = "blocked"
	// Unrouted is the same where there is no tunnel.
	Unrouted Kind = "unrouted"
	// BlackHole is a path that loses only large packets.
	BlackHole Kind = "mtu"
	// Dead is a peer that answers nothing.
	Dead Kind = "dead"
)

// A Fault is what is wrong with a path; the zero value is nothing. Paths with
// equal faults have the same remedy.
type Fault struct {
	Kind Kind
	// Tunnel names the outer packets, for Blocked.
	Tunnel string
	// Size is that of the packets that are lost, for BlackHole.
	Size int
}

// Describe gives the fault and its remedy, for the peers that who names.
func (f Fault) Describe(who string) string {
	switch f.Kind {
	case BlackHole:
		return fmt.Sprintf("MTU black hole on the way to %s: small packets pass, and those of %d bytes are lost; "+
			"raise the MTU of the network between the nodes, or lower the interfaces' or Backend.MTU", who, f.Size)
	case Dead:
		return fmt.Sprintf("no answer from %s, inside the overlay or outside it: the machine is down, cut off, or drops pings; "+
			"check it, and delete its Node if it is gone", who)
	case Unrouted:
		return fmt.Sprintf("pings reach %s, but not the pod subnet there: the network between drops or cannot route pods' addresses; "+
			"turn off its source and destination checks, give its routers the route, or use the vxlan backend", who)
	default:
		return fmt.Sprintf("pings reach %s, but not through the tunnel: %s is blocked between the nodes; "+
			"open it both ways in every firewall and security group, or if it is open, run `twill doctor` there", who, f.Tunnel)
	}
}

// A Path is the way to one peer's pods in one family.
type Path struct {
	// tunnel is empty if the peer is reached by plain routing.
	tunnel string
	// small and full go the way of pods' packets, and bare to the node itself.
	small, full, bare ping
	// gateway is set where the peer may lack the address of a tunnel device.
	gateway ping
}

// An Overlay is this node's end of its paths.
type Overlay struct {
	// Tunnels holds the tunnels by the index of their devices.
	Tunnels map[int]model.Tunnel
	// MTU is the pods'.
	MTU int
}

// NewOverlay finds the tunnels' devices among the host's links.
func NewOverlay(host *kernel.Host, tunnels []model.Tunnel, mtu int) Overlay {
	o := Overlay{Tunnels: map[int]model.Tunnel{}, MTU: mtu}
	for _, tunnel := range tunnels {
		if device, exists := host.Interface(tunnel.Device); exists {
			o.Tunnels[device.Index] = tunnel
		}
	}
	return o
}

// PathTo asks the kernel how it reaches the pods of the node at an address.
func (o Overlay) PathTo(pods netip.Prefix, node netip.Addr) Path {
	gateway := subnet.Gateway(pods).Addr()
	path := Path{small: ping{to: gateway, size: smallSize}, full: ping{to: node, size: o.MTU}, bare: ping{to: node, size: smallSize}}
	routes, err := netlink.RouteGet(gateway.AsSlice())
	if err != nil {
		return path
	}
	if tunnel, found := o.Tunnels[routes[0].LinkIndex]; found {
		if tunnel.Deviceless {
			path.gateway = path.small
		}
		// A tunnel device holds its subnet's first address.
		path.tunnel, path.small.to, path.full.to = tunnel.String(), pods.Addr(), pods.Addr()
	} else {
		// A node that has had no pod lacks the gateway, and Flannel's would forward the ping.
		path.small.oneHop = kernel.Addr(routes[0].Gw) == node
	}
	return path
}

// passes reports whether small packets get to the peer and back. Without a
// tunnel, an error from the peer shows that as well as a reply would.
func (p Path) passes(got answers) bool {
	return got.replied(p.small) || p.tunnel == "" && got[p.small] == p.bare.to
}

func (p Path) diagnose(got answers) Fault {
	switch {
	case p.passes(got) && got.replied(p.full):
		return Fault{}
	case p.passes(got) && p.tunnel == "" && !got.replied(p.bare):
		return Fault{} // The node drops pings to its own address, so the size cannot be tested.
	case p.passes(got):
		return Fault{Kind: BlackHole, Size: p.full.size}
	case !got.replied(p.bare):
		return Fault{Kind: Dead}
	case p.tunnel == "":
		return Fault{Kind: Unrouted}
	}
	return Fault{Kind: Blocked, Tunnel: p.tunnel}
}

// Test returns the fault of each path. A working tunnel costs one ping, and a
// working route two. It takes up to four seconds.
func Test(ctx context.Context, paths []Path) ([]Fault, error) {
	var pings []ping
	for _, p := range paths {
		if pings = append(pings, p.full); p.tunnel == "" {
			pings = append(pings, p.small)
		} else if p.gateway.to.IsValid() {
			pings = append(pings, p.gateway)
		}
	}
	got, err := pingAll(ctx, pings)
	if err != nil {
		return nil, err
	}
	var suspects []int
	pings = nil
	for i, p := range paths {
		if p.gateway.to.IsValid() && got.replied(p.gateway) && !got.replied(p.full) {
			p.small.to, p.full.to = p.gateway.to, p.gateway.to
			paths[i] = p
		}
		if !got.replied(p.full) || p.tunnel == "" && !p.passes(got) {
			suspects, pings = append(suspects, i), append(pings, p.small, p.full, p.bare)
		}
	}
	if got, err = pingAll(ctx, pings); err != nil {
		return nil, err
	}
	faults := make([]Fault, len(paths))
	for _, i := range suspects {
		faults[i] = paths[i].diagnose(got)
	}
	return faults, nil
}

// MTU returns the size of the largest packet that crosses a path with a black
// hole, or 0 if it cannot tell.
func (p Path) MTU(ctx context.Context) int {
	const sizesAtOnce = 32
	passes, fails := smallSize, p.full.size
	for fails-passes > 1 {
		var pings []ping
		step := (fails - passes + sizesAtOnce - 1) / sizesAtOnce
		for size := passes + step; size < fails; size += step {
			pings = append(pings, ping{to: p.full.to, size: size})
		}
		got, err := pingAll(ctx, pings)
		if err != nil {
			return 0
		}
		for _, sent := range pings {
			if got.replied(sent) {
				passes = sent.size
			}
		}
		fails = min(fails, passes+step)
	}
	return passes
}
