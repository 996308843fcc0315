package backendset

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"twill/backend"
	"twill/backend/catalog"
	"twill/internal/linux/kernel"
	"twill/internal/model"
)

const (
	// A backend with no use is marked as closing after idleTime. It then stays open for
	// drainTime: a peer may have taken it up before it saw the mark, and the fast path
	// takes up to a second to follow a route.
	idleTime  = 500 * time.Millisecond
	drainTime = 2 * time.Second
	// replaceTime bounds the wait for peers when only this node's key or port
	// changes: the old key may be in the wrong hands, and a peer may be down.
	replaceTime = 2 * time.Minute
)

// advance takes the next step toward the target, if the peers are ready for it.
func (s *Set) advance(in Inputs) error {
	if err := s.refuseClear(in); err != nil {
		return err
	}
	if !slices.Contains(s.running, s.target) {
		// Nothing opens for a backend that cannot run.
		if same := s.find(s.target.format); same != nil && !s.target.conflicts(same) {
			s.target.plan.Data = same.plan.Data
		}
		if err := s.plan(s.target, in); err != nil {
			return err
		}
	}
	if s.joining = len(s.running) == 0 || s.joining && len(s.running) > 1; s.joining && in.Listed {
		s.join(in)
	}
	head, err := s.openTarget(in)
	if err != nil {
		return err
	}
	if head != s.head {
		if s.head != nil && s.head.format != head.format && !s.joining {
			s.env.Log.Info("changing the backend", "from", s.head.format.String(), "to", head.format.String())
		}
		s.head = head
		s.changed()
	}
	return s.share(in)
}

// refuseClear keeps the node from leaving an encrypted backend that its peers run.
func (s *Set) refuseClear(in Inputs) error {
	// Once the change has begun, or if the node never got to encrypt, there is nothing to refuse.
	encrypts := s.head == nil || s.head.encrypted && s.first(func(b *instance) bool { return b.encrypted && b.ready }) != nil
	if s.allowClear || s.target.encrypted || !encrypts {
		return nil
	}
	encrypted, agreed := "", false
	for name, lease := range s.peers.Leases() {
		for _, o := range s.offersOf(lease) {
			if name != in.Node.Name && catalog.Encrypts(o.Type) {
				encrypted = o.Type
			}
			agreed = agreed || o.Type == s.target.format.Type && o.Role == roleTarget
		}
	}
	if encrypted == "" || s.head == nil && agreed {
		return nil
	}
	return fmt.Errorf("%s: the key Backend.Type is %s, but the running network uses %s, and pods' traffic would no longer be encrypted; "+
		"set it back, or pass --allow-backend-change to change it on every node", in.Config.Source, s.target.format.Type, encrypted)
}

// openTarget opens the target, or the interim backend that has to come before it,
// and returns the one that peers should move to.
func (s *Set) openTarget(in Inputs) (*instance, error) {
	t := s.target
	if slices.Contains(s.running, t) {
		return t, nil
	}
	if obstacle := s.first(t.conflicts); obstacle != nil {
		if obstacle.format == t.format && obstacle.closeBy.IsZero() {
			obstacle.closeBy = time.Now().Add(replaceTime)
		}
		if interim, err := s.openInterim(in); interim != nil || err != nil {
			return interim, err
		}
		// An earlier change is in the way. Any backend that all peers have will do
		// instead; failing that, peers go back to the obstacle, which frees the interim device.
		return cmp.Or(s.first(func(b *instance) bool { return !t.conflicts(b) && s.allSpeak(b, in.Node) }), obstacle), nil
	}
	same := s.find(t.format)
	switch {
	case same == nil && s.head != nil && s.head.spec.Interim && time.Since(s.lastClose) < drainTime:
		return s.head, nil // Peers must see the old device go, and drop their sessions with it.
	case same == nil:
		s.open(t)
	default:
		s.withdraw(same)
		same.stop()
		t.ready, s.running[slices.Index(s.running, same)] = same.ready, t
		t.mtu = same.mtu
		t.mtu.want(t.plan.MTU)
		s.changed()
	}
	return t, nil
}

func (s *Set) allSpeak(b *instance, node model.Node) bool {
	for name, lease := range s.peers.Leases() {
		if p := s.pairs[name]; p != nil && p.via != (backend.Format{}) && !s.speaks(b, node, lease) {
			return false
		}
	}
	return true
}

// openInterim returns the target's interim form, or nil while that of an earlier
// target is in the way.
func (s *Set) openInterim(in Inputs) (*instance, error) {
	wanted := s.target.spec
	wanted.Interim = true
	made, _, err := newInstance(wanted, in.Config.Source)
	if err != nil {
		return nil, err
	}
	if open := s.find(made.format); open != nil {
		return open, nil
	}
	if s.first(made.conflicts) != nil {
		return nil, nil
	}
	return made, s.startAndOpen(made, in)
}

func (s *Set) startAndOpen(b *instance, in Inputs) error {
	if err := b.start(s.env); err != nil {
		return err
	}
	if err := s.plan(b, in); err != nil {
		b.stop()
		return err
	}
	s.open(b)
	return nil
}

// share runs the interim backend for peers that replace their own key or port.
// One device cannot know a peer by two keys.
func (s *Set) share(in Inputs) (err error) {
	var shared *instance
	for name := range s.changing {
		if s.head == s.target && s.isReplacing(name) {
			shared, err = s.openInterim(in)
			break
		}
	}
	for _, b := range s.running {
		if b.shared != (b == shared) {
			b.shared = b == shared
			s.reconsider()
		}
	}
	return err
}

// isReplacing reports whether a peer is leaving the target's very format for its interim form.
func (s *Set) isReplacing(name string) bool {
	_, replacer := s.target.Backend.(backend.Replacer)
	return replacer && slices.ContainsFunc(s.offers[name], func(o offer) bool { return o.Interim && o.Role == roleTarget }) &&
		slices.ContainsFunc(s.offers[name], func(o offer) bool { return o.Format == s.target.format })
}

// join opens the backend that peers are leaving, on a node that is new to a
// cluster in the middle of a change.
func (s *Set) join(in Inputs) {
	users := map[backend.Format]int{}
	underWay, targetInUse := false, false
	for name, lease := range s.peers.Leases() {
		offers := s.offersOf(lease)
		if name == in.Node.Name || len(offers) == 0 {
			continue
		}
		runsTarget := s.speaks(s.target, in.Node, lease)
		underWay, targetInUse = underWay || runsTarget && len(offers) > 1, targetInUse || runsTarget
		if !runsTarget && s.first(func(b *instance) bool { return s.speaks(b, in.Node, lease) }) == nil {
			users[offers[0].Format]++
		}
	}
	// Beside peers that have the target and nothing else, any other is a mistake.
	if len(users) == 0 || targetInUse && !underWay {
		return
	}
	commonest := slices.MaxFunc(slices.Collect(maps.Keys(users)), func(a, b backend.Format) int {
		return cmp.Or(users[a]-users[b], cmp.Compare(b.String(), a.String()))
	})
	options, known := catalog.Options(commonest, nil)
	made, _, err := newInstance(spec{Type: commonest.Type, Options: options}, "a peer's lease")
	if !known || err != nil || made.format.PSKHash != commonest.PSKHash || made.format == s.target.format ||
		s.find(made.format) != nil || s.first(made.conflicts) != nil {
		return
	}
	if err := s.startAndOpen(made, in); err != nil {
		s.env.Log.Debug("cannot run the backend that peers are leaving", "error", err)
		return
	}
	s.env.Log.Info("joining a cluster that is changing its backend", "from", made.format.String(), "to", s.target.format.String())
}

func (s *Set) open(b *instance) {
	// A node with no traffic yet has none to lose.
	b.ready = s.joining || len(s.running) == 0
	if len(s.running) == 1 && !s.joining {
		for name := range s.peers.Leases() {
			s.pairs[name] = &pair{via: s.running[0].format}
		}
	}
	s.running, s.head = append(s.running, b), cmp.Or(s.head, b)
	s.changed()
}

// closeUnused closes the backends by which no packet goes any more.
func (s *Set) closeUnused() {
	for _, b := range slices.Clone(s.running) {
		overdue := !b.closeBy.IsZero() && time.Now().After(b.closeBy)
		drained := b.closing() && time.Since(b.closingSince) >= drainTime
		if b != s.head && b != s.target && (overdue || !b.ready || drained && len(s.dirty) == 0) {
			s.env.Log.Info("closed the old backend", "backend", b.format.String())
			s.close(b)
		}
	}
}

func (s *Set) close(b *instance) {
	s.running = slices.DeleteFunc(s.running, func(other *instance) bool { return other == b })
	s.withdraw(b)
	ofType := func(other *instance) bool { return other.format.Type == b.format.Type }
	if ofType(s.target) || s.first(ofType) != nil {
		b.stop()
	} else {
		b.remove(s.env)
	}
	if s.head == b {
		s.head = s.first(func(*instance) bool { return true })
	}
	if len(s.running) == 1 {
		clear(s.pairs)
		s.head.ready, s.head.idle = true, false
	}
	s.lastClose = time.Now()
	s.changed()
}

// withdraw takes the routes that a backend has learned out of the plan.
func (s *Set) withdraw(b *instance) {
	s.kernel.Withdraw(kernel.Entries{Routes: slices.Collect(maps.Keys(b.learned))})
}

// changed has the node and every peer planned again.
func (s *Set) changed() {
	s.generation++
	s.reconsider()
}
