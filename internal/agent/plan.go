package agent

import (
	"maps"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"time"

	"twill/backend"
	"twill/internal/backendset"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/underlay"
	"twill/subnet"
)

// patience is how long a new agent waits for the store before it comes up from
// the lease on disk, which may be out of date.
const patience = 2 * time.Second

var noSubnets [2]netip.Prefix

// planner holds what the node's plan is made from, and what follows from it.
type planner struct {
	// generation is that of the backends in the plan in force.
	generation int
	// inputs are those of the last plan that was made without an error.
	inputs planInputs
	home   [2]model.Underlay
	chosen [2]underlay.Choice
	// claim has no Backend until there is something to publish.
	claim subnet.Claim
	// lease and ownRoutes are those of the plan in force, which may be older.
	lease     subnet.Lease
	ownRoutes kernel.Entries
	backstops peerBackstops
	// followed is what follow last made of stated.
	stated, followed *subnet.Config
}

type planInputs struct {
	// listed is false while the saved lease stands in for the store.
	listed      bool
	config      *subnet.Config
	host        *kernel.Host
	name        string
	subnets     [2]netip.Prefix
	preferred   [2]netip.Addr
	internal    []netip.Addr
	annotations map[string]string
}

func (in planInputs) equal(other planInputs) bool {
	return in.listed == other.listed && in.config == other.config && in.host == other.host && in.name == other.name && in.subnets == other.subnets &&
		in.preferred == other.preferred && slices.Equal(in.internal, other.internal) && maps.Equal(in.annotations, other.annotations)
}

// replan makes a new plan for the node if anything that it rests on has changed.
func (a *Agent) replan() error {
	config, own, annotations := a.view.Config, a.view.Own, a.view.Annotations
	if !a.view.Listed {
		if time.Since(a.started) < patience {
			return nil
		}
		config, own = a.leases.Fallback(config, own.Name)
		if len(annotations) == 0 {
			annotations = a.leases.Annotations()
		}
	}
	if config == nil {
		return nil // The store says what it is waiting for.
	}
	config = a.follow(config, own)
	if own.HasSubnets() { // Pods outlast a lease, and so do their routes.
		a.kernel.SetPodSubnets(own.Subnets())
	}
	if err := a.kernel.Refresh(); err != nil {
		return err
	}
	inputs := planInputs{a.view.Listed, config, a.kernel.Host(), own.Name, own.Subnets(), a.view.Preferred, a.view.Internal, annotations}
	if inputs.equal(a.planner.inputs) && !a.backends.Changing() {
		return nil
	}
	previous := own
	if claim := a.planner.claim; claim.Backend != "" {
		// From here on the store follows this agent, not the other way round.
		previous.Backend, previous.Endpoints = claim.Backend, claim.Endpoints
	}
	choices, err := a.chooseUnderlay(config, previous)
	if err != nil {
		return err
	}
	node := model.Node{
		Name: own.Name, Networks: config.Networks, Subnets: own.Subnets(), Annotations: annotations,
		Underlay: [2]model.Underlay{choices[subnet.IPv4].Underlay, choices[subnet.IPv6].Underlay},
		Segments: model.SegmentsOf(inputs.host), OnLink: inputs.host.OnLink,
	}
	plan, err := a.backends.Plan(backendset.Inputs{
		Config: config, Last: a.leases.Config(own.Name), Node: node, Found: backend.Found{Lease: previous, Host: inputs.host}, Listed: inputs.listed,
	})
	if plan == nil {
		return err
	}
	if err := inputs.host.CheckOwners(plan.Devices); err != nil {
		return err
	}
	// With an error too, the plan is that of the old backend, which goes on.
	a.planner.inputs, a.planner.claim = inputs, claimFor(node, *plan, a.lastLease(own.Name))
	a.backends.Describe(&a.planner.claim)
	a.noteUnderlay(node, choices)
	if node.Subnets != noSubnets {
		a.adopt(config, node, *plan)
	}
	return err
}

// follow fills in what the configuration leaves to the running network. With the
// store's leases it decides once, so that no peer can change this node's backend.
func (a *Agent) follow(config *subnet.Config, own subnet.Lease) *subnet.Config {
	p := &a.planner
	if config != p.stated || !p.inputs.listed && a.view.Listed {
		leases := maps.Values(a.peers.Leases())
		if own.Runs(config.BackendType) != "" {
			leases = slices.Values([]*subnet.Lease{&own})
		}
		p.stated, p.followed = config, config.Following(leases)
	}
	return p.followed
}

// lastLease returns the lease that the node held last. After Flannel, subnet.env
// is all that is left of it.
func (a *Agent) lastLease(name string) subnet.Lease {
	lease := a.leases.Lease(name)
	if !lease.HasSubnets() {
		text, _ := os.ReadFile(a.options.SubnetFile)
		env, _ := subnet.ParseEnv(text) // With no readable file, the node asks for no subnet in particular.
		for family, gateway := range env.Gateways {
			lease.Endpoints[family].Subnet = gateway.Masked()
		}
	}
	return lease
}

// saveLease keeps on disk only what the store has confirmed. After a change of
// address, the one that it still holds is the way to find the lease again.
func (a *Agent) saveLease(pass *model.Pass) error {
	switch {
	case pass.Unleased:
		return a.leases.Void()
	case a.view.Published && !a.planner.claim.MovedFrom(a.claimed):
		return a.leases.Save(pass, a.planner.lease)
	}
	return nil
}

// claimFor returns the addresses to publish. A node with no subnets asks for those that it held last.
func claimFor(node model.Node, plan model.NodePlan, last subnet.Lease) subnet.Claim {
	claim, subnets := subnet.Claim{}, node.Subnets
	if subnets == noSubnets {
		subnets = last.Subnets()
	}
	for _, family := range subnet.Families {
		claim.Former[family] = last.Endpoints[family].PublicIP
		// One family's tunnel may carry the other's pods.
		outer := slices.ContainsFunc(plan.Tunnels, func(t model.Tunnel) bool { return t.Family == family })
		if node.Networks.Has(family) || outer {
			claim.Endpoints[family] = subnet.Endpoint{Subnet: subnets[family], PublicIP: node.Underlay[family].Public}
		}
	}
	return claim
}

// adopt puts a plan in force.
func (a *Agent) adopt(config *subnet.Config, node model.Node, plan model.NodePlan) {
	p, pass := &a.planner, &a.pass
	p.lease = subnet.Lease{Name: node.Name, Backend: p.claim.Backend, Endpoints: p.claim.Endpoints, Offers: p.claim.Offers}
	if config == pass.Config && node.Equal(pass.Node) && reflect.DeepEqual(plan, pass.Plan) && p.generation == a.backends.Generation() {
		return
	}
	if node.Subnets != pass.Node.Subnets {
		held := slices.DeleteFunc(subnet.Networks{node.Subnets[0], node.Subnets[1]}, func(p netip.Prefix) bool { return !p.IsValid() })
		a.options.Log.Info("leased", "subnets", held.String(), "backend", a.backends.Type(), "mtu", plan.MTU)
	}
	p.generation = a.backends.Generation()
	pass.Config, pass.Node, pass.Plan, pass.Replanned = config, node, plan, true

	last := a.lastLease(node.Name).Subnets()
	a.kernel.SetPodRanges(slices.Concat(node.Networks, last[:]))
	if plan.RoutedElsewhere { // Other programs may then have a route for every peer.
		a.kernel.ListRoutesInto(nil)
	} else {
		a.kernel.ListRoutesInto(node.Networks)
	}
	a.kernel.WantDevices(plan.Devices)
	a.kernel.Withdraw(p.ownRoutes)
	p.ownRoutes = kernel.Entries{Routes: slices.Concat(plan.Routes, a.ownBackstops(node, plan))}
	a.kernel.Want(p.ownRoutes)
	a.peers.Replan(a.backends, node, p.lease)
}
