// Package bgp sends pod traffic as it is, and tells the site's routers where
// this node's pods are. Peers on a link with the node are reached from their
// leases; the rest by what the routers teach, or by the default route.
package bgp

import (
	"cmp"
	"context"
	"log/slog"
	"net/netip"
	"reflect"
	"sync/atomic"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

type driver struct {
	log     *slog.Logger
	options options
	// latest is what the loop wants spoken. A value in changed tells Run to look.
	latest  atomic.Pointer[rib]
	changed chan struct{}

	// The rest belongs to the agent's loop.
	routes routeTable
}

// New returns the backend. It connects to nothing before its first Sync.
func New(keys *subnet.Keys, env backend.Env) backend.Backend {
	return &driver{log: env.Log, options: readOptions(keys), changed: make(chan struct{}, 1), routes: newRouteTable()}
}

func (*driver) PlanNode(node model.Node, _ backend.Found) (model.NodePlan, error) {
	mtu, err := node.PlainMTU()
	return model.NodePlan{MTU: mtu, RoutedElsewhere: true}, err
}

func (*driver) PlanPeer(node model.Node, peer subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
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

// Sync keeps the sessions that it has if the node's settings turn bad. The
// password's file sends no events, so every pass works the setup out again.
func (d *driver) Sync(pass *model.Pass) (backend.Learned, error) {
	node := pass.Node
	if pass.Unleased {
		node.Subnets = [2]netip.Prefix{} // They may be another node's by now.
	}
	current := d.latest.Load()
	wanted, err := d.options.setupFor(node)
	switch {
	case err == nil:
	case current == nil:
		wanted = setup{restartTime: d.options.restartTime} // No sessions, but an end to the wait for them.
	default:
		wanted = current.setup.holding(node.Subnets)
	}
	if current == nil || !reflect.DeepEqual(wanted, current.setup) {
		current = newRIB(wanted)
		d.latest.Store(current)
		select {
		case d.changed <- struct{}{}:
		default:
		}
	}
	return d.routes.follow(current, node.Segments, pass.Replanned), err
}

func (d *driver) Sessions() []backend.Session {
	if current := d.latest.Load(); current != nil {
		return current.sessions()
	}
	return nil
}

// Run keeps one speaker going. Any change of setup is a graceful restart, so
// that it takes the path that an upgrade takes, and loses as little.
func (d *driver) Run(ctx context.Context, wake func()) error {
	var running *speaker
	defer func() { running.stop() }()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-d.changed:
		}
		next := d.latest.Load()
		err := running.dismiss(ctx, next.setup)
		running.stop()
		var startErr error
		running, startErr = startSpeaker(ctx, next, d.log, wake)
		if err := cmp.Or(err, startErr); err != nil && ctx.Err() == nil {
			return err
		}
	}
}
