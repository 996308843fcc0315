package agent

import (
	"context"
	"maps"
	"slices"

	"twill/backend"
	"twill/internal/kernel"
)

// driver is the backend in force, if it has work of its own.
type driver struct {
	backend.Driver
	stop context.CancelFunc
	// learned holds the routes that it has added to the plan.
	learned map[kernel.Route]struct{}
}

// drive starts a new backend's own work, and ends the old one's.
func (a *Agent) drive(b backend.Backend) {
	next, _ := b.(backend.Driver)
	if next == a.driver.Driver {
		return
	}
	if a.driver.Driver != nil {
		a.driver.stop()
		a.kernel.Withdraw(kernel.Entries{Routes: slices.Collect(maps.Keys(a.driver.learned))})
	}
	a.driver = driver{Driver: next, learned: map[kernel.Route]struct{}{}}
	if next != nil {
		a.driver.stop = a.spawn(next.Run)
	}
}

// syncDriver gives the backend its turn, and reports whether all routes are known.
func (a *Agent) syncDriver() (complete bool, err error) {
	if a.driver.Driver == nil {
		return true, nil
	}
	learned, err := a.driver.Sync(&a.pass)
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
