package extension

import (
	"context"
	"fmt"
	"net/netip"

	"twill/internal/job"
	"twill/internal/model"
	"twill/subnet"
)

const (
	// maxRunning keeps the start of a large cluster from being a fork storm.
	maxRunning = 32
	// peerAttempts is bounded, because a command such as `ip route add` fails
	// for ever once its work is done.
	peerAttempts = 5

	// The subjects of problems in the journal.
	peerSubject    = "commands for subnet "
	recordsSubject = "extension records"
)

// A peer is one subnet's progress from what the commands were told to what is true.
type peer struct {
	name string
	job  *job.Job
	// wanted is zero for "absent". Submitted is what the job was last given.
	wanted    subject
	submitted *subject
	// rerouted says that another backend has the peer now. The remove command could delete its route.
	rerouted bool
	// added is what the add command last ran for. It is the job's.
	added subject
}

// key returns the subject's first subnet.
func (s subject) key() netip.Prefix {
	if s.Subnets[subnet.IPv4].IsValid() {
		return s.Subnets[subnet.IPv4]
	}
	return s.Subnets[subnet.IPv6]
}

// want notes what a subnet's commands should be told.
func (e *extension) want(key netip.Prefix, name string, wanted subject) *peer {
	if e.peers[key] == nil {
		e.peers[key] = &peer{job: e.newJob()}
	}
	p := e.peers[key]
	p.name, p.wanted, e.due[key] = name, wanted, p
	return p
}

func (e *extension) submitDue(pass *model.Pass) {
	for key, p := range e.due {
		if p.wanted == (subject{}) && !pass.Listed {
			continue // It may yet be listed.
		}
		delete(e.due, key)
		if p.submitted == nil || *p.submitted != p.wanted {
			p.submitted, e.active[key] = new(p.wanted), p
			update := &update{extension: e, key: key, name: p.name, networks: pass.Node.Networks, wanted: p.wanted, added: &p.added}
			update.rerouted = p.rerouted && p.wanted == subject{}
			p.job.Submit(update.run)
		}
	}
}

// collectFinished drops the peers that are removed, and reports whether every
// command has been tried at least once.
func (e *extension) collectFinished() (allTried bool) {
	allTried = true
	for key, p := range e.active {
		if p.job.Busy() {
			allTried = allTried && p.job.Err() != nil
			continue
		}
		if delete(e.active, key); p.wanted == (subject{}) && e.due[key] == nil {
			delete(e.peers, key)
		}
	}
	return allTried
}

// An update is a job's work for one subnet. A peer that has changed is removed
// as it was, then added as it is.
type update struct {
	*extension
	key      netip.Prefix
	name     string
	networks subnet.Networks
	wanted   subject
	added    *subject
	rerouted bool
	failures int
}

func (u *update) run(ctx context.Context) error {
	if *u.added != (subject{}) && *u.added != u.wanted {
		if !u.rerouted {
			if err := u.try(ctx, u.remove, *u.added); err != nil {
				return err
			}
		}
		*u.added = subject{}
		// A peer that is gone can have no open problem: the journal has logged it.
		u.env.Journal.Report(u.problemSubject(), nil)
		u.env.Journal.Report(recordsSubject, u.records.forget(u.key))
	}
	if u.wanted == (subject{}) {
		return nil
	}
	// The record comes first, so that no crash leaves a peer without one.
	if *u.added == (subject{}) && u.remove.script != "" {
		u.env.Journal.Report(recordsSubject, u.records.save(record{Name: u.name, Peer: u.wanted}))
	}
	*u.added = u.wanted
	return u.try(ctx, u.add, u.wanted)
}

// try runs a command and reports how it went. It returns an error only if the
// command is worth another try.
func (u *update) try(ctx context.Context, c command, about subject) error {
	u.slots <- struct{}{}
	_, err := c.run(ctx, u.networks, about)
	<-u.slots
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if err != nil {
		err = fmt.Errorf("peer %s: %w", u.name, err)
	}
	u.env.Journal.Report(u.problemSubject(), err)
	if u.failures++; err == nil || u.failures == peerAttempts {
		u.failures, err = 0, nil
	}
	return err
}

func (u *update) problemSubject() string { return peerSubject + u.key.String() }
