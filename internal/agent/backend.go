package agent

import (
	"context"
	"errors"
	"maps"
	"slices"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/subsystem"
)

// A runningBackend is a backend's subsystem, with what ends when it does.
type runningBackend struct {
	// Stateful is nil for a backend that is only a plan.
	backend.Stateful
	stop func()
	// learned holds the routes that it has added to the plan.
	learned map[kernel.Route]struct{}
}

// startBackend starts a new backend's subsystem. The old one keeps the node until
// a plan of the new one is in force, which may be never: it may be refused.
func (a *Agent) startBackend(b backend.Backend) error {
	if a.nextBackend != nil {
		a.stopBackend(*a.nextBackend)
	}
	a.nextBackend = &runningBackend{learned: map[kernel.Route]struct{}{}}
	stateful, ok := b.(backend.Stateful)
	if !ok {
		return nil
	}
	env := a.env
	var endJobs context.CancelFunc
	env.Jobs, endJobs = env.Jobs.Child()
	if _, err := stateful.Start(env); err != nil {
		endJobs()
		return err
	}
	endWatch := a.spawn(stateful.Watch)
	a.nextBackend.Stateful, a.nextBackend.stop = stateful, func() { endJobs(); endWatch() }
	return nil
}

func (a *Agent) stopBackend(b runningBackend) {
	if b.Stateful != nil {
		b.stop()
		a.kernel.Withdraw(kernel.Entries{Routes: slices.Collect(maps.Keys(b.learned))})
	}
}

// syncBackend gives the backend its turn, and reports whether all routes are known.
func (a *Agent) syncBackend() (complete bool, err error) {
	pass := &a.pass
	if a.nextBackend != nil && pass.Replanned {
		if old := a.backend; old.Stateful != nil && old.Name() != pass.Config.BackendType {
			endJobs := old.stop
			a.backend.stop = func() {}
			a.env.Jobs.New().Submit(func(ctx context.Context) error {
				defer endJobs()
				removal := &subsystem.Removal{Paths: a.env.Paths, Nftables: a.env.Nftables}
				return errors.Join(old.Remove(ctx, removal), removal.Finish())
			})
		}
		a.stopBackend(a.backend)
		a.backend, a.nextBackend = *a.nextBackend, nil
		// To a new backend, every peer is new.
		first := a.pass
		pass, first.Changed = &first, nil
		for key, peer := range first.Peers {
			first.Changed = append(first.Changed, model.PeerChange{PeerKey: key, New: peer})
		}
	}
	if a.backend.Stateful == nil {
		return true, nil
	}
	err = a.backend.Sync(pass)
	learner, ok := a.backend.Stateful.(backend.Learner)
	if !ok {
		return true, err
	}
	learned := learner.Learned(pass)
	a.kernel.Withdraw(kernel.Entries{Routes: learned.Withdrawn})
	a.kernel.Want(kernel.Entries{Routes: slices.Clone(learned.Added)})
	for _, route := range learned.Withdrawn {
		delete(a.backend.learned, route)
	}
	for _, route := range learned.Added {
		a.backend.learned[route] = struct{}{}
	}
	return !learned.Incomplete, err
}
