// Package vxlan carries pod traffic in VXLAN, in Flannel's layout: a device
// for each family, and for each peer a route, a neighbour and an FDB entry.
package vxlan

import (
	"fmt"
	"math"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

const (
	// defaultPort is Linux's, which Flannel inherits. IANA's is 4789.
	defaultPort = 8472
	maxVNI      = 1<<24 - 1
	// headerLen counts the UDP and VXLAN headers and the inner Ethernet header.
	headerLen = 8 + 8 + 14
)

type vxlan struct {
	vni, port, mtu               int
	gbp, learning, directRouting bool
	// fresh holds the MACs for a node that has never had any.
	fresh [2]kernel.MAC
}

// New reads the backend's options.
func New(options *subnet.Keys) backend.Backend {
	v := &vxlan{
		vni:   options.Int("VNI", 1, 0, maxVNI),
		port:  options.Int("Port", defaultPort, 1, math.MaxUint16),
		mtu:   options.Int("MTU", 0, subnet.IPv4.MinMTU(), math.MaxUint16),
		fresh: [2]kernel.MAC{randomMAC(), randomMAC()},
	}
	subnet.Get(options, "GBP", &v.gbp)
	subnet.Get(options, "Learning", &v.learning)
	subnet.Get(options, "DirectRouting", &v.directRouting)
	options.Ignore("MacPrefix", "Name") // For Windows nodes that share the configuration.
	return v
}

func deviceName(vni int, family subnet.Family) string {
	return [...]string{"flannel.", "flannel-v6."}[family] + strconv.Itoa(vni)
}

func (v *vxlan) PlanNode(node model.Node, found backend.Found) (model.NodePlan, error) {
	plan := model.NodePlan{MTU: math.MaxInt}
	for _, family := range node.Families() {
		name := deviceName(v.vni, family)
		if len(name) >= unix.IFNAMSIZ {
			return plan, fmt.Errorf("the device name %s is longer than Linux allows; give Backend.VNI fewer digits", name)
		}
		mtu, err := node.MTU(family, v.mtu, family.HeaderLen()+headerLen)
		if err != nil {
			return plan, err
		}
		mac := v.identity(family, found)
		underlay := node.Underlay[family]
		plan.MTU = min(plan.MTU, mtu)
		plan.Data[family] = leaseData{VNI: v.vni, MAC: mac}.marshal()
		plan.Devices = append(plan.Devices, kernel.Device{
			Name: name, MTU: mtu, MAC: mac,
			Addresses: []netip.Prefix{node.TunnelAddress(family)},
			Kind:      device{vni: v.vni, port: v.port, gbp: v.gbp, learning: v.learning, parent: underlay.Index, source: underlay.Address},
		})
		plan.Tunnels = append(plan.Tunnels, model.Tunnel{
			Family: family, Device: name, Protocol: unix.IPPROTO_UDP, Port: uint16(v.port), VXLAN: true, VNI: uint32(v.vni),
		})
	}
	return plan, nil
}

func (v *vxlan) PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
	var plan model.PeerPlan
	remote, err := backend.PublicIP(peer, family)
	if err != nil {
		return plan, err
	}
	endpoint := peer.Endpoints[family]
	data, err := parseLeaseData(endpoint.Data)
	if err != nil {
		return plan, err
	}
	if v.directRouting {
		if route, err := node.DirectRoute(endpoint); err == nil {
			plan.Routes = []kernel.Route{route}
			return plan, nil
		}
	}
	// Old releases of Flannel, and appliances that mimic them, publish no VNI.
	if data.VNI != 0 && data.VNI != v.vni {
		return plan, fmt.Errorf("it uses VNI %d and this node %d; give every node the same Backend.VNI", data.VNI, v.vni)
	}
	link, nextHop := deviceName(v.vni, family), endpoint.Subnet.Addr()
	plan.Identity = "MAC address " + data.MAC.String()
	plan.Neighbors = []kernel.Neighbor{{Link: link, IP: nextHop, MAC: data.MAC}}
	plan.FDB = []kernel.FDBEntry{{Link: link, MAC: data.MAC, Remote: remote}}
	plan.Routes = []kernel.Route{{Dst: endpoint.Subnet, Link: link, Via: nextHop, OnLink: true}}
	return plan, nil
}
