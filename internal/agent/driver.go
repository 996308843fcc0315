package agent

import (
	"context"
	"maps"
	"slices"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/internal/model"
)

// driver is the backend in force, if it has work of its own.
type driver struct {
	backend.Driver
	stop context.CancelFunc
	// learned holds the routes that it has added to the plan.
	learned map[kernel.Route]struct{}
}

// drive starts a new backend's own work. The old one keeps the node until a
// plan of the new one is in force, which may be never: it may be refused.
func (a *Agent) drive(b backend.Backend) {
	if a.nextDriver != nil {
		a.retire(*a.nextDriver)
	}
	a.nextDriver = &driver{learned: map[kernel.Route]struct{}{}}
	if next, drives := b.(backend.Driver); drives {
		a.nextDriver.Driver, a.nextDriver.stop = next, a.spawn(next.Run)
	}
}

func (a *Agent) retire(d driver) {
	if d.Driver != nil {
		d.stop()
		a.kernel.Withdraw(kernel.Entries{Routes: slices.Collect(maps.Keys(d.learned))})
	}
}

// syncDriver gives the backend its turn, and reports whether all routes are known.
func (a *Agent) syncDriver() (complete bool, err error) {
	pass := &a.pass
	if a.nextDriver != nil && pass.Replanned {
		a.retire(a.driver)
		a.driver, a.nextDriver = *a.nextDriver, nil
		// To a new driver, every peer is new.
		first := a.pass
		pass, first.Changed = &first, nil
		for key, peer := range first.Peers {
			first.Changed = append(first.Changed, model.PeerChange{PeerKey: key, New: peer})
		}
	}
	if a.driver.Driver == nil {
		return true, nil
	}
	learned, err := a.driver.Sync(pass)
	a.kernel.Withdraw(kernel.Entries{Routes: learned.Withdrawn})
	a.kernel.Want(kernel.Entries{Routes: slices.Clone(learned.Added)})
	for _, route := range learned.Withdrawn {
		delete(a.driver.learned, route)
	}
	for _, route := range learned.Added {
		a.driver.learned[route] = struct{}{}
	}
	return !learned.Incomplete, err
}
