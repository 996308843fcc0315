package ipsec

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/backoff"
	"twill/internal/subsystem"
)

// pollInterval paces the look at sessions that have not settled.
const pollInterval = 250 * time.Millisecond

// A negotiator runs charon, and has it keep a session with every peer. It meets
// the loop only in the fields under mu.
type negotiator struct {
	options
	env  subsystem.Env
	poke chan struct{}
	// running is held while there is a charon.
	running sync.Mutex

	mu   sync.Mutex
	up   bool
	want map[string]connection
	// dirty names the connections to look at, and owners the connection of each SPI.
	dirty  map[string]bool
	owners map[uint32]string
	// sessions holds those that the loop has yet to take.
	sessions map[string]session
}

// A loaded connection is one that the running charon has.
type loaded struct {
	connection
	// reqID is for its next handshake.
	reqID uint32
	spis  []uint32
	// retry paces the handshakes, and retryAt is the earliest time for the next.
	retry   backoff.Backoff
	retryAt time.Time
	// renewAfter is the age at which a session is replaced.
	renewAfter time.Duration
}

func newLoaded(c connection) *loaded {
	return &loaded{connection: c, retry: backoff.Backoff{Min: time.Second, Max: 30 * time.Second}, renewAfter: renewTime + rand.N(renewSpread)}
}

func newNegotiator(o options, env subsystem.Env) *negotiator {
	return &negotiator{
		options: o, env: env, poke: make(chan struct{}, 1),
		want: map[string]connection{}, dirty: map[string]bool{}, owners: map[uint32]string{}, sessions: map[string]session{},
	}
}

func (n *negotiator) locked(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
	if len(n.dirty) > 0 {
		select {
		case n.poke <- struct{}{}:
		default:
		}
	}
}

// set changes some connections. A zero one is removed.
func (n *negotiator) set(changed map[string]connection) {
	n.locked(func() {
		for name, c := range changed {
			if n.want[name], n.dirty[name] = c, true; c == (connection{}) {
				delete(n.want, name)
			}
			delete(n.sessions, name)
		}
	})
}

func (n *negotiator) recheckAll() {
	n.locked(func() {
		for name := range n.want {
			n.dirty[name] = true
		}
	})
}

func (n *negotiator) recheckSA(spi uint32) {
	n.locked(func() {
		if name, known := n.owners[spi]; known {
			n.dirty[name] = true
		}
	})
}

func (n *negotiator) takeSessions() (sessions map[string]session) {
	n.locked(func() {
		if len(n.sessions) > 0 {
			sessions, n.sessions = n.sessions, map[string]session{}
		}
	})
	return sessions
}

func (n *negotiator) isUp() (up bool) {
	n.locked(func() { up = n.up })
	return up
}

// run runs one charon until it fails or ctx ends, and calls recovered once it is up.
func (n *negotiator) run(ctx context.Context, program string, recovered func()) error {
	n.running.Lock()
	defer n.running.Unlock()
	if err := errors.Join(ctx.Err(), checkPorts()); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var process sync.WaitGroup
	process.Go(func() { cancel(runCharon(ctx, program, n.env.Log)) })
	cancel(n.serve(ctx, recovered))
	process.Wait()
	n.locked(func() {
		n.up = false
		clear(n.owners)
	})
	return context.Cause(ctx)
}

// connect sets a new charon up, and returns its clients for commands and for events.
func (n *negotiator) connect(ctx context.Context) (commands, events *client, err error) {
	if commands, err = dial(ctx, "list-sa"); err != nil {
		return nil, nil, err
	}
	if err := commands.loadKey(ctx, n.psk); err != nil {
		return nil, nil, err
	}
	// Only charon knows the proposals, and a bad one must show before there is a peer.
	const trial = "(trial)"
	loopback := netip.IPv6Loopback()
	if err := commands.load(ctx, trial, connection{local: loopback, public: loopback, remote: loopback}, n.options, 1); err != nil {
		return nil, nil, fmt.Errorf("Backend.ESPProposal %.80q: %w; write it as strongSwan does, such as %s", n.espProposal, err, defaultESPProposal)
	}
	if err := commands.unload(ctx, trial); err != nil {
		return nil, nil, err
	}
	events, err = dial(ctx, "ike-updown", "child-updown", "child-rekey")
	return commands, events, err
}

func (n *negotiator) serve(ctx context.Context, recovered func()) error {
	commands, events, err := n.connect(ctx)
	if err != nil {
		return err
	}
	go n.follow(events)
	n.recheckAll()
	n.locked(func() { n.up = true })
	recovered()

	connections, due := map[string]*loaded{}, map[string]time.Time{}
	for {
		var poll <-chan time.Time
		if len(due) > 0 {
			poll = time.After(max(pollInterval, time.Until(slices.MinFunc(slices.Collect(maps.Values(due)), time.Time.Compare))))
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-n.poke:
		case <-poll:
		}
		var names map[string]bool
		n.locked(func() { names, n.dirty = n.dirty, map[string]bool{} })
		for name, at := range due {
			if time.Now().After(at) {
				names[name] = true
			}
		}
		for name := range names {
			if due[name], err = n.reconcile(ctx, commands, connections, name); err != nil {
				return err
			} else if due[name].IsZero() {
				delete(due, name)
			}
		}
	}
}

// follow marks the connections that charon's events name, until the client ends.
func (n *negotiator) follow(c *client) {
	for event := range c.events {
		if len(c.events) >= eventBuffer-1 {
			n.recheckAll()
		}
		n.locked(func() {
			for _, key := range event.Message.Keys() {
				if _, known := n.want[key]; known {
					n.dirty[key] = true
				}
			}
		})
	}
}

// reconcile brings one connection a step nearer to a settled session, and returns
// when to look again: zero if it is gone.
func (n *negotiator) reconcile(ctx context.Context, c *client, connections map[string]*loaded, name string) (due time.Time, err error) {
	var wanted connection
	n.locked(func() { wanted = n.want[name] })
	sas, err := c.list(ctx, name)
	if err != nil {
		return due, err
	}
	l := connections[name]
	if l != nil && l.connection != wanted {
		if err := c.unload(ctx, name); err != nil {
			return due, err
		}
		for _, sa := range sas {
			c.terminate(ctx, sa)
		}
		n.report(name, l, nil, session{})
		delete(connections, name)
		l, sas = nil, nil
	}
	if wanted == (connection{}) {
		return due, nil
	}
	if l == nil {
		l = newLoaded(wanted)
		connections[name] = l
	}
	sas = slices.DeleteFunc(sas, func(sa ikeSA) bool {
		switch {
		case sa.isSpent():
		case l.lostSA(sa):
			n.env.Journal.Repaired(saKind, name, "missing")
		default:
			return false
		}
		c.terminate(ctx, sa)
		return true
	})
	s := sessionOf(sas, time.Now())
	// A random reqid differs from any earlier charon's.
	if l.reqID == s.reqID || l.reqID == 0 {
		l.reqID = 1<<16 + rand.Uint32N(1<<30)
		if err := c.load(ctx, name, l.connection, n.options, l.reqID); err != nil {
			return due, err
		}
	}
	n.report(name, l, sas, s)
	due, initiate := l.schedule(s, time.Now())
	// charon repeats a request by itself.
	if initiate && !slices.ContainsFunc(sas, func(sa ikeSA) bool { return sa.State == "CONNECTING" }) {
		if err := c.initiate(ctx, name); err != nil {
			n.env.Log.Warn("cannot begin a handshake", "peer", name, "error", err)
		}
	}
	return due, nil
}

// schedule returns when to look at a session again, and whether to begin a handshake now.
func (l *loaded) schedule(s session, now time.Time) (due time.Time, initiate bool) {
	switch renewAt := s.handshake.Add(l.renewAfter); {
	case s.exists() && !s.settled:
		return now, false
	case s.exists() && now.Before(renewAt):
		l.retry.Reset()
		l.retryAt = time.Time{}
		if !s.nextRetirement.IsZero() && s.nextRetirement.Before(renewAt) {
			return s.nextRetirement, false
		}
		return renewAt, false
	case now.Before(l.retryAt):
		return l.retryAt, false
	}
	l.retryAt = now.Add(l.retry.Next())
	return l.retryAt, true
}

// lostSA reports whether the kernel lacks an SA that charon believes it has.
func (l *loaded) lostSA(sa ikeSA) bool {
	missing := func(to netip.Addr, spi uint32) bool {
		_, err := readSA(to, spi)
		return errors.Is(err, unix.ESRCH)
	}
	for _, child := range sa.Children {
		// While a child replaces another, its outbound SA comes later.
		if in, out := child.spis(); child.State == "INSTALLED" && (missing(l.local, in) || len(sa.Children) == 1 && missing(l.remote, out)) {
			return true
		}
	}
	return false
}

// report hands a session to the loop, unless the connection has changed meanwhile.
func (n *negotiator) report(name string, l *loaded, sas []ikeSA, s session) {
	n.locked(func() {
		for _, spi := range l.spis {
			delete(n.owners, spi)
		}
		l.spis = nil
		for _, sa := range sas {
			for _, child := range sa.Children {
				in, out := child.spis()
				l.spis, n.owners[in], n.owners[out] = append(l.spis, in, out), name, name
			}
		}
		if n.want[name] == l.connection {
			n.sessions[name] = s
		}
	})
	n.env.Jobs.Wake()
}
