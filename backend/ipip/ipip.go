// Package ipip carries IPv4 pod traffic inside IPv4, in Flannel's layout: one
// device with no fixed remote end, which sends each packet to its route's next hop.
package ipip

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

const deviceName = "flannel.ipip"

type ipip struct{ directRouting bool }

// New reads the backend's options.
func New(options *subnet.Keys) backend.Backend {
	var i ipip
	subnet.Get(options, "DirectRouting", &i.directRouting)
	return i
}

func (i ipip) Format() backend.Format { return backend.Format{DirectRouting: i.directRouting} }

func (ipip) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	if node.Networks.Has(subnet.IPv6) {
		return model.NodePlan{}, errors.New("the ipip backend carries only IPv4; set EnableIPv6 to false, or use gre or vxlan")
	}
	mtu, err := node.MTU(subnet.IPv4, 0, subnet.IPv4.HeaderLen())
	if err != nil {
		return model.NodePlan{}, err
	}
	return model.NodePlan{
		MTU: mtu,
		Devices: []kernel.Device{{
			Name: deviceName, MTU: mtu,
			Addresses: []netip.Prefix{node.TunnelAddress(subnet.IPv4)},
			Kind:      device{source: node.Underlay[subnet.IPv4].Address},
		}},
		Tunnels: []model.Tunnel{{Family: subnet.IPv4, Device: deviceName, Protocol: unix.IPPROTO_IPIP}},
	}, nil
}

func (i ipip) PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
	var plan model.PeerPlan
	remote, err := backend.PublicIP(peer, family)
	if err != nil {
		return plan, err
	}
	route := kernel.Route{Dst: peer.Endpoints[family].Subnet, Link: deviceName, Via: remote, OnLink: true}
	if i.directRouting {
		if direct, err := node.DirectRoute(peer.Endpoints[family]); err == nil {
			route = direct
		}
	}
	plan.Routes = []kernel.Route{route}
	return plan, nil
}

// device is the kernel.Kind of the tunnel. Its source tells it apart from
// tunl0, which the kernel makes for itself.
type device struct{ source netip.Addr }

func (d device) Template(attrs netlink.LinkAttrs) netlink.Link {
	return &netlink.Iptun{LinkAttrs: attrs, Local: d.source.AsSlice()}
}

func (d device) Mismatch(existing netlink.Link) string {
	link, ok := existing.(*netlink.Iptun)
	if !ok {
		return "of type " + existing.Type()
	}
	if kernel.Addr(link.Local) != d.source || !link.Remote.IsUnspecified() {
		return fmt.Sprintf("a tunnel from %s to %s", link.Local, link.Remote)
	}
	return ""
}
