// Package gre carries pod traffic of both families in GRE over IPv4. One
// multipoint device serves every peer: a route names the peer's next hop, and
// that hop's neighbour entry holds the peer's address in place of a MAC.
package gre

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

const (
	deviceName = "flannel.gre"
	// headerLen is that of GRE with no key, checksum or sequence number.
	headerLen = 4
	// outerTTL is fixed, or the underlay's routers would count as the pods' hops.
	outerTTL = 64
)

type gre struct{ directRouting bool }

// New reads the backend's options.
func New(options *subnet.Keys) backend.Backend {
	var g gre
	subnet.Get(options, "DirectRouting", &g.directRouting)
	return g
}

func (g gre) Format() backend.Format { return backend.Format{DirectRouting: g.directRouting} }

func (gre) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	underlay := node.Underlay[subnet.IPv4]
	if !underlay.Valid() {
		return model.NodePlan{}, errors.New("the gre backend runs over IPv4, and the node has no IPv4 address; name its interface with --iface, or use vxlan")
	}
	mtu, err := node.MTU(subnet.IPv4, 0, subnet.IPv4.HeaderLen()+headerLen)
	if err != nil {
		return model.NodePlan{}, err
	}
	return model.NodePlan{
		MTU:     mtu,
		Devices: []kernel.Device{{Name: deviceName, MTU: mtu, Addresses: node.TunnelAddresses(), Kind: device{source: underlay.Address}}},
		Tunnels: []model.Tunnel{{Family: subnet.IPv4, Device: deviceName, Protocol: unix.IPPROTO_GRE}},
	}, nil
}

func (g gre) PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
	var plan model.PeerPlan
	remote, err := backend.PublicIP(peer, subnet.IPv4)
	if err != nil {
		return plan, err
	}
	endpoint := peer.Endpoints[family]
	if g.directRouting {
		if route, err := node.DirectRoute(endpoint); err == nil {
			plan.Routes = []kernel.Route{route}
			return plan, nil
		}
	}
	nextHop := endpoint.Subnet.Addr()
	plan.Neighbors = []kernel.Neighbor{{Link: deviceName, IP: nextHop, Remote: remote}}
	plan.Routes = []kernel.Route{{Dst: endpoint.Subnet, Link: deviceName, Via: nextHop, OnLink: true}}
	return plan, nil
}

// device is the kernel.Kind of the tunnel.
type device struct{ source netip.Addr }

func (d device) Template(attrs netlink.LinkAttrs) netlink.Link {
	return &netlink.Gretun{LinkAttrs: attrs, Local: d.source.AsSlice(), Ttl: outerTTL}
}

func (d device) Mismatch(existing netlink.Link) string {
	link, ok := existing.(*netlink.Gretun)
	if !ok {
		return "of type " + existing.Type()
	}
	if flags := link.IFlags | link.OFlags; kernel.Addr(link.Local) != d.source || !link.Remote.IsUnspecified() || flags != 0 {
		return fmt.Sprintf("a tunnel from %s to %s with GRE flags %#x", link.Local, link.Remote, flags)
	}
	return ""
}
