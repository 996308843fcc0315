package extension

import (
	"context"
	"fmt"
	"net/netip"
	"sync"

	"twill/subnet"
)

const (
	// maxRunning keeps the start of a large cluster from being a fork storm.
	maxRunning = 32
	// peerAttempts is bounded, because a command such as `ip route add` fails
	// for ever once its work is done.
	peerAttempts = 5
)

// A peer is one subnet's progress from what the commands were told to what is true.
type peer struct {
	name string
	// wanted and added are zero for "absent".
	wanted, added subject
	// fresh says that the add command ran after the latest PostStartupCommand.
	fresh bool
	// busy says that a worker has the peer.
	busy bool
}

// key returns the subject's first subnet.
func (s subject) key() netip.Prefix {
	if s.Subnets[subnet.IPv4].IsValid() {
		return s.Subnets[subnet.IPv4]
	}
	return s.Subnets[subnet.IPv6]
}

// peer finds or makes a subnet's entry, and marks it as due. The caller holds e.mu.
func (e *extension) peer(key netip.Prefix) *peer {
	if e.peers[key] == nil {
		e.peers[key] = &peer{}
	}
	e.due[key], e.untried[key] = true, true
	return e.peers[key]
}

func (e *extension) want(key netip.Prefix, name string, wanted subject) {
	p := e.peer(key)
	p.name, p.wanted = name, wanted
}

// recallPeers notes what an earlier agent added, to remove the peers that have left since.
func (e *extension) recallPeers() {
	recalled, err := e.records.load()
	e.journal.Report("extension records", err)
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, r := range recalled {
		p := e.peer(r.Peer.key())
		if p.added = r.Peer; p.name == "" {
			p.name = r.Name
		}
	}
}

// A pool holds the workers, one for each peer that has commands to run.
type pool struct {
	running sync.WaitGroup
	slots   chan struct{}
	wake    func()
}

func newPool(wake func()) *pool { return &pool{slots: make(chan struct{}, maxRunning), wake: wake} }

func (e *extension) startWorkers(ctx context.Context, workers *pool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for key := range e.due {
		p := e.peers[key]
		if p.wanted == (subject{}) && !e.listed {
			continue // It may yet be listed.
		}
		delete(e.due, key)
		if !p.busy {
			p.busy = true
			workers.running.Go(func() {
				for more := true; more && ctx.Err() == nil; {
					more = e.step(ctx, workers, key, p)
				}
			})
		}
	}
}

// step runs a peer's next command, and reports whether there was one. A peer
// that has changed is removed as it was, then added as it is.
func (e *extension) step(ctx context.Context, workers *pool, key netip.Prefix, p *peer) bool {
	e.mu.Lock()
	was := *p
	present := was.added != subject{}
	idle := was.wanted == was.added && (was.fresh || !present)
	if idle {
		p.busy = false
		e.tried(key, workers)
		if !present {
			delete(e.peers, key)
			delete(e.due, key)
		}
	} else {
		p.fresh = true
	}
	e.mu.Unlock()

	var added subject
	switch {
	case idle:
		return false
	case present && was.added != was.wanted:
		// A peer that is gone can have no open problem: the journal has logged it.
		if e.runForPeer(ctx, workers, e.remove, was.added, p); ctx.Err() != nil {
			return false
		}
		e.journal.Report(problemSubject(key), nil)
		e.journal.Report("extension records", e.records.forget(key))
	default:
		// The record comes first, so that no crash leaves a peer without one.
		added = was.wanted
		if !present && e.remove.script != "" {
			e.journal.Report("extension records", e.records.save(record{Name: was.name, Peer: added}))
		}
		e.runForPeer(ctx, workers, e.add, added, p)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	p.added = added
	return true
}

// tried notes that a peer no longer holds up the node's readiness. The caller holds e.mu.
func (e *extension) tried(key netip.Prefix, workers *pool) {
	if delete(e.untried, key); len(e.untried) == 0 && !e.converged {
		workers.wake()
	}
}

func problemSubject(key netip.Prefix) string { return "commands for subnet " + key.String() }

// runForPeer retries a command until it works, or the peer changes again.
func (e *extension) runForPeer(ctx context.Context, workers *pool, c command, about subject, p *peer) {
	e.mu.Lock()
	name, goal, networks := p.name, p.wanted, e.networks
	e.mu.Unlock()
	_ = persist(ctx, peerAttempts, func() error { // Each failure is reported below.
		workers.slots <- struct{}{}
		_, err := c.run(ctx, networks, about)
		<-workers.slots
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			err = fmt.Errorf("peer %s: %w", name, err)
		}
		e.journal.Report(problemSubject(about.key()), err)
		e.mu.Lock()
		defer e.mu.Unlock()
		if err != nil {
			e.tried(about.key(), workers)
		}
		if p.wanted != goal {
			return nil
		}
		return err
	})
}
