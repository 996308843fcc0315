// Package bgp sends pod traffic as it is, and tells the site's routers where
// this node's pods are. Peers on a link with the node are reached from their
// leases; the rest by what the routers teach, or by the default route.
package bgp

import (
	"cmp"
	"context"
	"net/netip"
	"reflect"
	"sync/atomic"
	"time"

	"twill/backend"
	"twill/internal/backoff"
	"twill/internal/job"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

type bgp struct {
	subsystem.Base
	options options
	env     subsystem.Env
	speaker *job.Job
	// latest has the setup that the speaker should run.
	latest atomic.Pointer[rib]
	routes routeTable
}

// New returns the backend. It connects to nothing before its first Sync.
func New(keys *subnet.Keys) backend.Backend {
	return &bgp{options: readOptions(keys), routes: newRouteTable()}
}

func (*bgp) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	mtu, err := node.PlainMTU()
	return model.NodePlan{MTU: mtu, RoutedElsewhere: true}, err
}

func (*bgp) PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
	var plan model.PeerPlan
	if _, err := backend.PublicIP(peer, family); err != nil {
		return plan, err
	}
	// A peer on another link is the routers' business.
	if route, err := node.DirectRoute(peer.Endpoints[family]); err == nil {
		plan.Routes = []kernel.Route{route}
	}
	return plan, nil
}

func (*bgp) Name() string { return "bgp" }

func (b *bgp) Start(env subsystem.Env) (bool, error) {
	b.env, b.speaker = env, env.Jobs.New()
	return true, nil
}

// Sync keeps the sessions that it has if the node's settings turn bad. The
// password's file sends no events, so every pass works the setup out again.
//
// Any change of setup is a graceful restart, so that it takes the path that an
// upgrade takes, and loses as little.
func (b *bgp) Sync(pass *model.Pass) error {
	node := pass.Node
	if pass.Unleased {
		node.Subnets = [2]netip.Prefix{} // They may be another node's by now.
	}
	current := b.latest.Load()
	wanted, err := b.options.setupFor(node)
	switch {
	case err == nil:
	case current == nil:
		wanted = setup{restartTime: b.options.restartTime} // No sessions, but an end to the wait for them.
	default:
		wanted = current.setup.holding(node.Subnets)
	}
	if current == nil || !reflect.DeepEqual(wanted, current.setup) {
		next := newRIB(wanted)
		b.latest.Store(next)
		b.speaker.Restart(func(ctx context.Context) error { return b.speak(ctx, next) })
	}
	return cmp.Or(err, b.speaker.Err())
}

func (b *bgp) Learned(pass *model.Pass) backend.Learned {
	current := b.latest.Load()
	learned := b.routes.update(current, pass.Node, pass.Replanned)
	learned.Unannounced = len(current.down()) == len(current.setup.routers)
	return learned
}

// Remove has a running speaker end its sessions for good, so that the routers
// drop the node's routes at once.
func (b *bgp) Remove(context.Context, *subsystem.Removal) error {
	if b.speaker != nil {
		b.latest.Store(newRIB(setup{}))
		b.speaker.Cancel()
	}
	return nil
}

// speak runs a speaker until ctx ends.
func (b *bgp) speak(ctx context.Context, r *rib) error {
	if len(r.setup.routers) == 0 {
		return nil
	}
	s, err := startSpeaker(ctx, r, b.env.Log, b.env.Jobs.Wake)
	if err != nil {
		return err
	}
	defer s.stop()
	b.speaker.Recovered()
	// The node is ready without its routers, and GoBGP says nothing of a refused OPEN.
	if backoff.Sleep(ctx, time.Until(r.deadline)); ctx.Err() == nil {
		for _, router := range r.down() {
			b.env.Log.Warn("no BGP session yet; check the router's entry for this node, both AS numbers and the password", "router", router)
		}
	}
	<-ctx.Done()
	return s.removeRouters(context.WithoutCancel(ctx), b.latest.Load().setup)
}
