// Package udp carries pod traffic through the agent itself, for kernels with no
// tunnel of their own. As in Flannel, each packet from a tun device becomes the
// whole payload of one UDP datagram.
package udp

import (
	"cmp"
	"context"
	"encoding/json"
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
	deviceName  = "flannel0"
	defaultPort = 8285
	headerLen   = 8
	// routeMetric lets the route of a Flannel that is put back win over ours.
	// Flannel would not replace ours, which outlives the agent.
	routeMetric = 1
)

type udp struct {
	port        uint16
	allowChange bool
	peers       peerTable
	// proxy is nil while none runs. Only Sync touches it.
	proxy *proxy
	// stopped hears of a proxy that ended by itself.
	stopped chan struct{}
	// lifetime ends with Run, and the proxies with it.
	lifetime context.Context
	end      context.CancelFunc
}

// New reads the backend's options.
func New(options *subnet.Keys, env backend.Env) backend.Backend {
	u := &udp{
		port:        uint16(options.Int("Port", defaultPort, 1, math.MaxUint16)),
		allowChange: env.AllowChange,
		stopped:     make(chan struct{}, 1),
	}
	u.lifetime, u.end = context.WithCancel(context.Background())
	return u
}

// outerFamily is the datagrams' family. One tunnel carries both of the pods'.
func outerFamily(node model.Node) subnet.Family { return node.Families()[0] }

// publishedPort returns the port in a lease, or zero: Flannel publishes none.
func publishedPort(lease subnet.Lease, outer subnet.Family) uint16 {
	var data struct{ Port uint16 }
	if json.Unmarshal([]byte(lease.Endpoints[outer].Data), &data) != nil {
		return 0
	}
	return data.Port
}

func (u *udp) PlanNode(node model.Node, found backend.Found) (model.NodePlan, error) {
	outer := outerFamily(node)
	if running := publishedPort(found.Lease, outer); running != 0 && running != u.port && !u.allowChange {
		return model.NodePlan{}, backend.RefuseChange("Port", strconv.Itoa(int(running)), strconv.Itoa(int(u.port)))
	}
	mtu, err := node.MTU(outer, 0, outer.HeaderLen()+headerLen)
	if err != nil {
		return model.NodePlan{}, err
	}
	plan := model.NodePlan{
		MTU:     mtu,
		Devices: []kernel.Device{{Name: deviceName, MTU: mtu, Addresses: node.TunnelAddresses(), Kind: device{}}},
		Routes:  backend.RoutesInto(deviceName, node.Networks, routeMetric),
		Tunnels: []model.Tunnel{{Family: outer, Device: deviceName, Protocol: unix.IPPROTO_UDP, Port: u.port}},
	}
	plan.Data[outer] = fmt.Sprintf(`{"Port":%d}`, u.port)
	return plan, nil
}

// PlanPeer only checks the lease: the way to the peer is in the proxy's own table.
func (*udp) PlanPeer(node model.Node, peer subnet.Lease, _ subnet.Family) (model.PeerPlan, error) {
	_, err := backend.PublicIP(peer, outerFamily(node))
	return model.PeerPlan{}, err
}

func (u *udp) Run(ctx context.Context, wake func()) error {
	defer u.end()
	for {
		select {
		case <-u.stopped:
			wake()
		case <-ctx.Done():
			return nil
		}
	}
}

func (u *udp) Sync(pass *model.Pass) (backend.Learned, error) {
	outer := outerFamily(pass.Node)
	// Departures come first, because a subnet may move from one lease to another.
	u.peers.mu.Lock()
	for _, change := range pass.Changed {
		if change.Old != nil {
			u.peers.remotes.Delete(change.Old.Lease.Endpoints[change.Family].Subnet)
		}
	}
	for _, change := range pass.Changed {
		if change.New != nil {
			lease := change.New.Lease
			remote := netip.AddrPortFrom(lease.Endpoints[outer].PublicIP, cmp.Or(publishedPort(*lease, outer), u.port))
			u.peers.remotes.Insert(lease.Endpoints[change.Family].Subnet, remote)
		}
	}
	u.peers.mu.Unlock()
	return backend.Learned{}, u.ensureProxy(netip.AddrPortFrom(pass.Node.Underlay[outer].Address, u.port))
}

// ensureProxy starts a proxy, unless a working one listens on local.
func (u *udp) ensureProxy(local netip.AddrPort) error {
	if u.proxy != nil {
		if u.proxy.local == local && !u.proxy.failed.Load() {
			return nil
		}
		u.proxy.stop()
	}
	var err error
	u.proxy, err = startProxy(u.lifetime, local, &u.peers, u.stopped)
	return err
}
