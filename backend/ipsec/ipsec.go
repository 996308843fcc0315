// Package ipsec encrypts pod traffic with the kernel's ESP, in tunnel mode, and
// has strongSwan's daemon charon negotiate the security associations (SAs).
//
// The wire format and the IKE settings are Flannel's. The layout on the node is
// not: each pod network is routed into an XFRM interface, which drops what it
// has no SA for. So routes choose the backend during a change, as with any other.
package ipsec

import (
	"net/netip"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/instance"
	"twill/internal/job"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

const (
	deviceName = "flannel.ipsec"

	defaultESPProposal = "aes128gcm16-sha256-prfsha256-ecp256"
	minPSKLen          = 96

	// espOverhead is Flannel's figure, which is that of AES-CBC with SHA-256.
	espOverhead  = 57
	udpHeaderLen = 8

	ikePort, natTraversalPort = 500, 4500
)

// interfaceID ties this agent's policies and SAs to its device.
func interfaceID() uint32 { return 0x7477_0000 + uint32(instance.Number()) }

type options struct {
	psk, espProposal string
	udpEncap         bool
}

type ipsec struct {
	subsystem.Base
	options
	env subsystem.Env
	// program is charon's path, once it has been found.
	program string

	peers    map[string]*peer
	policies *policyTable
	ike      *negotiator
	// daemon runs charon, from the first Sync on.
	daemon *job.Job
}

// New reads the backend's options.
func New(keys *subnet.Keys) backend.Backend {
	b := &ipsec{options: options{espProposal: defaultESPProposal}}
	subnet.Get(keys, "UDPEncap", &b.udpEncap)
	subnet.Get(keys, "ESPProposal", &b.espProposal)
	if b.espProposal = strings.ToLower(strings.TrimSpace(b.espProposal)); b.espProposal == "" {
		keys.Fail("ESPProposal", "it is empty; leave it out for the default, %s", defaultESPProposal)
	}
	if subnet.Get(keys, "PSK", &b.psk); len(b.psk) < minPSKLen {
		keys.Fail("PSK", "it has %d characters, and needs at least %d; make one with `openssl rand -hex 48`", len(b.psk), minPSKLen)
	}
	return b
}

// outerFamily is that of the ESP packets. One pair of SAs carries both of the pods' families.
func outerFamily(node model.Node) subnet.Family { return node.Families()[0] }

func (b *ipsec) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	outer := outerFamily(node)
	overhead := outer.HeaderLen() + espOverhead
	// IKE may move to the second port at the peer's wish, and ESP follows it there across NAT.
	tunnels := []model.Tunnel{
		{Family: outer, Protocol: unix.IPPROTO_ESP, Authenticated: true},
		{Family: outer, Protocol: unix.IPPROTO_UDP, Port: natTraversalPort, Authenticated: true},
		{Family: outer, Protocol: unix.IPPROTO_UDP, Port: ikePort, Authenticated: true},
	}
	if b.udpEncap {
		overhead, tunnels = overhead+udpHeaderLen, tunnels[1:]
	}
	tunnels[0].Device, tunnels[0].Deviceless = deviceName, true
	mtu, err := node.MTU(outer, 0, overhead)
	if err == nil && b.program == "" {
		b.program, err = findCharon()
	}
	return model.NodePlan{
		MTU:     mtu,
		Devices: []kernel.Device{{Name: deviceName, MTU: mtu, Addresses: node.TunnelAddresses(), Kind: device{}}},
		Routes:  backend.RoutesInto(deviceName, node.Networks, 0),
		Tunnels: tunnels,
	}, err
}

// PlanPeer's route replaces any that an earlier backend left, which would lead around the device.
func (*ipsec) PlanPeer(node model.Node, lease subnet.Lease, family subnet.Family) (plan model.PeerPlan, err error) {
	if _, err = backend.PublicIP(lease, outerFamily(node)); err == nil {
		plan.Routes = []kernel.Route{{Dst: lease.Endpoints[family].Subnet, Link: deviceName}}
	}
	return plan, err
}

// A connection holds the two ends of the tunnel to one peer.
type connection struct {
	// public is this node's identity. It differs from local behind NAT.
	local, public, remote netip.Addr
	// The subnets are indexed by family, and are zero in one that the pair doesn't share.
	localSubnets, remoteSubnets [2]netip.Prefix
}

// connectionTo returns zero for a name that is no peer's.
func connectionTo(name string, pass *model.Pass) (c connection) {
	outer := outerFamily(pass.Node)
	for _, family := range pass.Node.Families() {
		if peer := pass.Peers[model.PeerKey{Name: name, Family: family}]; peer != nil && peer.Lease.Endpoints[outer].PublicIP.IsValid() {
			c.local, c.public, c.remote = pass.Node.Underlay[outer].Address, pass.Node.Underlay[outer].Public, peer.Lease.Endpoints[outer].PublicIP
			c.localSubnets[family], c.remoteSubnets[family] = pass.Node.Subnets[family], peer.Lease.Endpoints[family].Subnet
		}
	}
	return c
}

// device is the kernel.Kind of the XFRM interface.
type device struct{}

func (device) Template(attrs netlink.LinkAttrs) netlink.Link {
	return &netlink.Xfrmi{LinkAttrs: attrs, Ifid: interfaceID()}
}

func (device) Mismatch(existing netlink.Link) string {
	if link, ok := existing.(*netlink.Xfrmi); !ok || link.Ifid != interfaceID() {
		return "not twill's XFRM interface"
	}
	return ""
}
