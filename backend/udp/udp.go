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
	"sync/atomic"

	"golang.org/x/sys/unix"

	"twill/backend"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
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

var errStarting = fmt.Errorf("%w for the proxy to start", journal.ErrWaiting)

type udp struct {
	subsystem.Base
	port  uint16
	peers peerTable
	proxy *job.Job
	// wanted is where the proxy should run, and running where it does, if it does.
	wanted  attachment
	running atomic.Pointer[attachment]
}

// An attachment is the proxy's two ends.
type attachment struct {
	local       netip.AddrPort
	deviceIndex int
}

// New reads the backend's options.
func New(options *subnet.Keys) backend.Backend {
	return &udp{port: uint16(options.Int("Port", defaultPort, 1, math.MaxUint16))}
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

func (u *udp) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	outer := outerFamily(node)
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

// Verify is always true. As a Verifier, the proxy knows a peer before its route leads here, and after.
func (*udp) Verify(model.Node, subnet.Lease) bool { return true }

func (*udp) Name() string { return "udp" }

func (u *udp) Start(env subsystem.Env) (bool, error) {
	u.proxy = env.Jobs.New()
	return true, nil
}

func (u *udp) Sync(pass *model.Pass) error {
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

	device, _ := pass.Host.Interface(deviceName)
	if wanted := (attachment{netip.AddrPortFrom(pass.Node.Underlay[outer].Address, u.port), device.Index}); wanted != u.wanted {
		u.wanted = wanted
		u.proxy.Restart(func(ctx context.Context) error {
			defer u.running.Store(nil)
			return runProxy(ctx, wanted.local, &u.peers, func() { u.running.Store(&wanted); u.proxy.Recovered() })
		})
	}
	if running := u.running.Load(); running == nil || *running != u.wanted {
		return cmp.Or(u.proxy.Err(), errStarting)
	}
	return nil
}

// listening is the address at which the proxy runs, if it does.
const listening = status.Section[netip.AddrPort]("udpProxy")

func (u *udp) Status() (status.Report, error) {
	running := u.running.Load()
	if running == nil {
		return status.Report{Rows: []status.Row{{Text: "proxy\tstopped"}}}, nil
	}
	report, err := listening.Report(running.local)
	report.Rows = []status.Row{{Text: "proxy\tlistening on " + running.local.String()}}
	return report, err
}

// Check looks for the one way in which this backend differs: it needs the agent.
func (*udp) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	const check = "UDP proxy"
	device, exists := node.Host.Interface(deviceName)
	switch local := listening.Of(node.Status); {
	case local.IsValid():
		return []status.Check{status.Checked(check, "listening on "+local.String())}
	case exists && device.Link.Attrs().Alias == kernel.OwnAlias():
		return []status.Check{status.Failed(check, "it is not running, so no packet passes between this node's pods and others; start the agent, or see `twill status`")}
	}
	return nil
}
