// Package kube is the store that keeps leases on Kubernetes Nodes. A node's
// subnets are its podCIDRs, and the rest of its lease is Flannel's annotations.
package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"reflect"
	"sync"
	"time"

	"twill/internal/backoff"
	"twill/internal/kubeapi"
	"twill/subnet"
)

// spreadPerNode paces the lists after an outage: every Node lists every Node.
const spreadPerNode = 25 * time.Millisecond

// Options configures a Store.
type Options struct {
	Client *kubeapi.Client
	// HangUp closes the client's connection.
	HangUp func()
	// Config may leave its Networks to the cluster.
	Config *subnet.Config
	// NodeName names this node. Without it, it is the node that the pod
	// PodName in PodNamespace runs on.
	NodeName, PodName, PodNamespace string
	// AnnotationPrefix is the value of --kube-annotation-prefix.
	AnnotationPrefix string
	// SetCondition has the store set NetworkUnavailable to False once the node is ready.
	SetCondition bool
}

// A Store implements subnet.Store with one watch on Nodes.
type Store struct {
	subnet.Mailbox
	options Options
	prefix  string
	// changed tells the writer to look at state again.
	changed chan struct{}

	// rivals belongs to the watch's goroutine.
	rivals rivals
	// written is the last claim that the Node was known to hold. It belongs to the writer's goroutine.
	written subnet.Claim

	mu     sync.Mutex
	state  state
	posted subnet.View
	wake   func()
}

// state is all that the store knows about this node. What it points to never
// changes, so a copy is a snapshot.
type state struct {
	name   string
	config configs
	own    *node
	// holder is the lease of a node that keeps this node's subnet, if one does.
	holder *subnet.Lease
	claim  subnet.Claim
	listed bool
	// readErr and writeErr are the latest failures of the watch and the writer.
	readErr, writeErr error
}

// New returns a store. It sends nothing until Run.
func New(options Options) (*Store, error) {
	prefix, err := AnnotationPrefix(options.AnnotationPrefix)
	if err != nil {
		return nil, err
	}
	if options.NodeName == "" && (options.PodName == "" || options.PodNamespace == "") {
		return nil, errors.New("this node's name is unknown; set NODE_NAME, or POD_NAME and POD_NAMESPACE")
	}
	s := &Store{options: options, prefix: prefix, changed: make(chan struct{}, 1), wake: func() {}}
	s.update(nil, func(st *state) {
		st.name = options.NodeName
		if len(options.Config.Networks) > 0 {
			st.config = newConfigs(options.Config)
		}
	})
	return s, nil
}

// Run implements subnet.Store.
func (s *Store) Run(ctx context.Context, wake func()) {
	s.mu.Lock()
	s.wake = wake
	s.mu.Unlock()

	name := s.findName(ctx)
	if name == "" {
		return
	}
	var writer sync.WaitGroup
	defer writer.Wait()
	writer.Go(func() { s.write(ctx) })
	decoder := nodeDecoder{self: name, prefix: []byte(s.prefix), scratch: annotations{}}
	kubeapi.Mirror[node]{
		Collection: kubeapi.Collection{Path: "/api/v1/nodes"},
		Decode:     decoder.decode,
		Equal:      (*node).equal,
		Notify:     func(update kubeapi.Update[node]) { s.receive(name, update) },
		// A node that boots while etcd is down still gets its routes.
		AcceptCached: true,
		Spread:       func(nodes int) time.Duration { return time.Duration(nodes) * spreadPerNode },
	}.Run(ctx, s.options.Client)
}

// Publish implements subnet.Store.
func (s *Store) Publish(claim subnet.Claim) {
	if claim.MovedFrom(s.snapshot().claim) {
		s.options.HangUp()
	}
	s.update(nil, func(st *state) { st.claim = claim })
}

func (s *Store) findName(ctx context.Context) string {
	name, pod := s.options.NodeName, s.options.PodName
	var pace backoff.Backoff
	for name == "" && ctx.Err() == nil {
		object, err := s.options.Client.Get(ctx, "/api/v1/namespaces/"+url.PathEscape(s.options.PodNamespace)+"/pods/"+url.PathEscape(pod))
		if name = object.Spec().Text(podSpecNodeName); name == "" {
			err = fmt.Errorf("NODE_NAME is not set, and the pod %s does not tell this node's name: %w", pod, cmp.Or(err, errors.New("it has no nodeName")))
		}
		s.update(nil, func(st *state) { st.name, st.readErr = name, err })
		if err != nil {
			backoff.Sleep(ctx, pace.Next())
		}
	}
	return name
}

func (s *Store) receive(self string, update kubeapi.Update[node]) {
	peers := make(subnet.Changes, len(update.Changed))
	for name, n := range update.Changed {
		switch {
		case name == self:
		case n == nil:
			peers[name] = nil
		default:
			n.lease.Name = name // The same text, so that one copy serves.
			peers[name] = &n.lease
		}
	}
	own, ownChanged := update.Changed[self]
	if s.rivals.record(peers); ownChanged {
		s.rivals.setOwn(own)
	}
	s.update(peers, func(st *state) {
		st.holder = s.rivals.holder()
		// Nothing may be pruned, nor the node's subnet given up, on a list from a cache.
		st.listed, st.readErr = st.listed || update.Listed && update.Stale == nil, update.Stale
		if ownChanged {
			st.own = own
		}
	})
}

// update changes the state, and wakes only those whom the change concerns.
func (s *Store) update(peers subnet.Changes, change func(*state)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.state
	change(&s.state)
	if s.state == before && len(peers) == 0 {
		return
	}
	if before.writeErr = s.state.writeErr; s.state != before {
		select {
		case s.changed <- struct{}{}:
		default:
		}
	}
	if view, _ := s.state.assess(); len(peers) > 0 || !reflect.DeepEqual(view, s.posted) {
		s.posted = view
		s.Post(view, peers)
		s.wake()
	}
}

func (s *Store) snapshot() state {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// assess returns the view of a state, and the annotations to change.
func (st state) assess() (view subnet.View, edits annotations) {
	view = subnet.View{Config: st.config.whole, Own: subnet.Lease{Name: st.name}, Listed: st.listed}
	var problem error
	switch {
	case st.own != nil:
		edits, problem = st.assessNode(&view)
	case st.listed:
		problem = fmt.Errorf("there is no Node named %q; wait for the kubelet to register it, or set NODE_NAME to the name that `kubectl get nodes` shows", st.name)
	}
	view.Unleased = st.listed && view.Config != nil && !view.Own.HasSubnets()
	view.Trouble = cmp.Or(st.readErr, problem, st.writeErr)
	view.Published = edits != nil && len(edits) == 0
	return view, edits
}

// assessNode adds this node's Node to view. Edits are nil if nothing may be published.
func (st state) assessNode(view *subnet.View) (edits annotations, err error) {
	local := st.own.local
	view.Own, view.Internal, view.Annotations = st.own.lease, local.internal, local.annotations
	// A garbled annotation of the store's own is simply written again.
	view.Own.Defect = ""

	var granted [2]netip.Prefix
	switch {
	case !st.hasPodCIDR():
		err = fmt.Errorf("the Node %s has no podCIDR; run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr (kubeadm: --pod-network-cidr), or set the Node's spec.podCIDR", st.name)
	case st.holder != nil:
		err = fmt.Errorf("the podCIDR of the Node %s overlaps that of %s, which is older and Ready, and keeps it; delete the Node %[1]s and let it join again", st.name, st.holder.Name)
	case st.config.whole != nil:
		view.Config, granted, err = st.config.grant(st.own.lease)
	}
	var badAddress error
	for _, family := range subnet.Families {
		view.Own.Endpoints[family].Subnet, view.Own.Endpoints[family].Defect = granted[family], ""
		var bad error
		if view.Preferred[family], bad = local.annotations.setting(familyKeys[family].preferred, family); granted[family].IsValid() {
			badAddress = cmp.Or(badAddress, bad)
		}
	}
	if badAddress == nil && view.Own.HasSubnets() && st.claim.Backend != "" {
		edits, badAddress = local.annotations.edits(st.claim)
	}
	return edits, cmp.Or(badAddress, err)
}

func (st state) hasPodCIDR() bool {
	return st.own != nil && st.own.lease.HasSubnets()
}
