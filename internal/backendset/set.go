// Package backendset runs the node's backend, and changes it for another with no
// outage.
//
// During a change a node runs the old backend beside the new, and publishes an
// offer for each that it can receive. It sends to each peer by the best backend
// that both offer, and closes one once no packet goes that way in either
// direction. Outside a change there is one backend, and no offer is published.
package backendset

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"

	"twill/backend"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/peers"
	"twill/internal/subsystem"
	"twill/subnet"
)

// Routes is the kernel's plan, to which backends add what they learn.
type Routes interface {
	Want(kernel.Entries)
	Withdraw(kernel.Entries)
	Check(kernel.Entries) error
}

// A Set holds the backends that run on the node. It belongs to the agent's loop.
type Set struct {
	env    subsystem.Env
	kernel Routes
	peers  *peers.Table
	// allowClear permits a change from an encrypted backend to one that is not.
	allowClear bool

	// target is the backend of config. It runs once it has a plan and there is room for it.
	config *subnet.Config
	target *instance
	// running is in the order of opening, and head is the one that peers should move to.
	running []*instance
	head    *instance
	// generation counts the changes to running.
	generation int
	// joining says that the node came up with no backend of its own to go on with.
	joining bool
	// lastClose is when a backend was last closed.
	lastClose time.Time

	// offers holds those of the peers that publish any, and changing names the
	// peers whose offers show a change.
	offers   map[string][]offer
	changing map[string]bool
	// pairs is empty unless several backends run. Dirty names those to decide again.
	pairs map[string]*pair
	dirty map[string]bool

	file stateFile
}

// New returns a set with no backend.
func New(env subsystem.Env, k Routes, table *peers.Table, allowClear bool) *Set {
	return &Set{
		env: env, kernel: k, peers: table, allowClear: allowClear, file: stateFile{path: statePath(env.StateDir)},
		offers: map[string][]offer{}, changing: map[string]bool{}, pairs: map[string]*pair{}, dirty: map[string]bool{},
	}
}

// Inputs are what a plan is made from.
type Inputs struct {
	Config *subnet.Config
	// Last is the configuration that the last agent ran, or nil.
	Last  *subnet.Config
	Node  model.Node
	Found backend.Found
	// Listed says that the peers are known. Until then no backend opens or closes.
	Listed bool
}

// Changing reports whether a change is under way, here or on a peer. The plan
// then depends on the peers too.
func (s *Set) Changing() bool {
	return len(s.running) > 1 || s.head != s.target || len(s.changing) > 0 || s.head != nil && !s.head.mtu.settled()
}

// Generation differs whenever the running backends do.
func (s *Set) Generation() int { return s.generation }

// Type returns the type of the backend that the node runs or is moving to.
func (s *Set) Type() string { return s.head.format.Type }

// Plan opens and closes backends as the configuration and the peers allow, and
// returns the plan for all that run. If the configured one cannot run it
// returns why, together with the plan of the old one, if there is any.
func (s *Set) Plan(in Inputs) (*model.NodePlan, error) {
	if s.config == nil {
		s.restore(in)
	}
	targetErr := s.configure(in.Config)
	for _, b := range slices.Clone(s.running) {
		if err := s.plan(b, in); err != nil && !s.abandon(b, in, err) {
			return nil, err
		}
	}
	// The agent applies no plan while the node has no subnets.
	if targetErr == nil && (in.Listed && in.Node.Subnets != [2]netip.Prefix{} || len(s.running) == 0) {
		s.closeUnused()
		targetErr = s.advance(in)
	}
	if in.Listed {
		for _, b := range s.running {
			s.agreeOnMTU(b, in.Node)
		}
	}
	if len(s.running) == 0 {
		return nil, targetErr
	}
	return s.mergePlans(in.Node), targetErr
}

// configure makes the backend that a configuration asks for.
func (s *Set) configure(config *subnet.Config) error {
	wanted := specOf(config)
	if s.config = config; s.target != nil && s.target.spec.equal(wanted) {
		return nil
	}
	if s.target != nil && !slices.Contains(s.running, s.target) {
		s.target.stop()
	}
	s.target = nil
	made, warnings, err := newInstance(wanted, config.Source)
	if err != nil {
		return err
	}
	for _, warning := range slices.Concat(config.Warnings, warnings) {
		s.env.Log.Warn(warning, "config", config.Source)
	}
	// A Replacer may differ by more than its options, as WireGuard does by its key.
	_, replacer := made.Backend.(backend.Replacer)
	if same := s.find(made.format); same != nil && same.spec.equal(wanted) && !replacer {
		s.target = same
		return nil
	}
	if err := made.start(s.env); err != nil {
		return err
	}
	s.target = made
	return nil
}

// plan plans one backend, with the identity that it has published.
func (s *Set) plan(b *instance, in Inputs) error {
	found := backend.Found{Host: in.Found.Host, Lease: in.Found.Lease}
	for family, data := range b.plan.Data {
		found.Lease.Endpoints[family].Data = data
	}
	plan, err := b.PlanNode(in.Node, found)
	switch {
	case err == nil:
		b.plan, b.planned = plan, true
		b.mtu.follow(plan.MTU)
		return nil
	case b.spec.equal(specOf(in.Config)):
		return fmt.Errorf("%s: %w", in.Config.Source, err)
	}
	return fmt.Errorf("the backend %s, which ran before: %w", b.format, err)
}

// abandon closes an earlier agent's backend that cannot run again, if the
// configured one can. It reports whether it did.
func (s *Set) abandon(b *instance, in Inputs, cause error) bool {
	t := s.target
	if b.planned || t == nil || t == b || !in.Listed || errors.Is(cause, journal.ErrWaiting) || s.refuseClear(in) != nil || s.plan(t, in) != nil {
		return false
	}
	s.env.Log.Warn("cannot keep the old backend during the change", "error", cause)
	s.close(b)
	return true
}

// mergePlans returns what the running backends need together. The head's comes first.
func (s *Set) mergePlans(node model.Node) *model.NodePlan {
	if len(s.running) == 1 {
		plan := s.head.mtu.adjust(s.head.plan)
		// Between its two steps, a change is still under way.
		plan.Changing, plan.Encrypted = s.head.spec.Interim, s.head.encrypted
		return &plan
	}
	// No whole network is routed into a device: each peer's route picks its backend.
	merged := &model.NodePlan{MTU: math.MaxInt, Changing: true}
	for _, b := range slices.Concat([]*instance{s.head}, s.running) {
		plan := b.mtu.adjust(b.plan)
		for _, device := range plan.Devices {
			if i := slices.IndexFunc(merged.Devices, func(d kernel.Device) bool { return d.Name == device.Name }); i >= 0 {
				merged.Devices[i].MTU = max(merged.Devices[i].MTU, device.MTU)
			} else {
				merged.Devices = append(merged.Devices, device)
				merged.AsymmetricLinks = append(merged.AsymmetricLinks, device.Name)
			}
		}
		for _, tunnel := range b.plan.Tunnels {
			if !slices.Contains(merged.Tunnels, tunnel) {
				merged.Tunnels = append(merged.Tunnels, tunnel)
			}
		}
		link := node.Underlay[subnet.IPv4].Interface
		if (len(b.plan.Tunnels) == 0 || b.format.DirectRouting) && link != "" && !slices.Contains(merged.AsymmetricLinks, link) {
			merged.AsymmetricLinks = append(merged.AsymmetricLinks, link)
		}
		merged.MTU, merged.ReceiveMTU = min(merged.MTU, plan.MTU), max(merged.ReceiveMTU, plan.ReceiveMTU)
		merged.RoutedElsewhere = merged.RoutedElsewhere || b.plan.RoutedElsewhere
		merged.Encrypted = merged.Encrypted || b.encrypted
	}
	return merged
}

// PlanPeer implements peers.Planner, with the backend that was chosen for the peer.
func (s *Set) PlanPeer(node model.Node, lease subnet.Lease, family subnet.Family) (model.PeerPlan, error) {
	if lease.Name == node.Name {
		return s.primary().PlanPeer(node, lease, family)
	}
	b := s.sendsBy(lease.Name)
	seen, _, err := s.project(b, node, &lease)
	if err != nil {
		return model.PeerPlan{}, err
	}
	plan, err := b.PlanPeer(node, *seen, family)
	if err != nil || len(s.running) == 1 {
		return plan, err
	}
	pods := lease.Endpoints[family].Subnet
	for _, whole := range b.plan.Routes {
		if len(plan.Routes) == 0 && subnet.Covers(whole.Dst, pods) {
			plan.Routes = []kernel.Route{{Dst: pods, Link: whole.Link}}
		}
	}
	// Another backend may have left the default route open to pods' traffic.
	if b.encrypted {
		plan.Routes = append(plan.Routes, kernel.Route{Dst: pods, Type: kernel.Unreachable, Metric: kernel.LastResort})
	}
	// A packet that was routed just before the pair moved still needs the old entries.
	if p := s.pairs[lease.Name]; p != nil && s.find(p.former) != nil {
		old := p.formerEntries[family]
		if n := old.Neighbors; min(len(n), len(old.FDB)) > 0 && pods.Contains(n[0].IP) && (len(plan.Neighbors) == 0 || plan.Neighbors[0].Link != n[0].Link) {
			plan.Neighbors, plan.FDB = append(plan.Neighbors, n[0]), append(plan.FDB, old.FDB[0])
		}
	}
	return plan, nil
}

// sendsBy returns the backend by which the node sends to a peer.
func (s *Set) sendsBy(name string) *instance {
	if p := s.pairs[name]; p != nil {
		return cmp.Or(s.find(p.via), s.head)
	}
	return s.head
}

func (s *Set) find(format backend.Format) *instance {
	return s.first(func(b *instance) bool { return b.format == format })
}

// first returns the oldest running backend that matches, or nil.
func (s *Set) first(match func(*instance) bool) *instance {
	if i := slices.IndexFunc(s.running, match); i >= 0 {
		return s.running[i]
	}
	return nil
}
