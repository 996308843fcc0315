package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/subnet"
)

var (
	errNotListed    = errors.New("waiting for the first complete list of leases")
	errLearning     = errors.New("waiting for the backend to learn its routes")
	errNoLease      = errors.New("waiting for this node's subnet")
	errNotPublished = errors.New("waiting for this node's lease to be published")
)

func (a *Agent) loop(ctx context.Context) error {
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case errand := <-a.errands:
			errand()
			continue
		case <-a.wakeups:
			a.pass.Tick = false
		case <-ticker.C:
			a.pass.Tick = true
		}
		a.health.set(a.converge())
		a.journal.Flush()
	}
}

// converge is one pass. Start-up, restart, takeover and repair are all this
// same path. It returns why the node is not ready, or nil.
func (a *Agent) converge() error {
	var changes subnet.Changes
	a.view, changes = a.options.Store.Take()
	a.peers.Record(changes)
	a.backends.Record(changes)
	a.journal.Report("store", a.view.Trouble)

	// A step that fails never stops the later ones: they go on with the last good plan.
	fault := a.report("kernel", a.kernel.Refresh())
	fault = cmp.Or(fault, a.report("plan", a.replan()))
	if a.pass.Config != nil {
		fault = cmp.Or(fault, a.apply())
	}

	// From the saved lease, a subsystem may be waiting for the store as well.
	if a.pass.Config != nil && !a.pass.Unleased && a.pass.HeldBy == "" && (fault == nil || !a.view.Listed) {
		a.health.podsCanStart()
	}

	switch {
	case fault != nil:
	case !a.view.Listed:
		fault = cmp.Or(a.view.Trouble, errNotListed)
	case !a.view.Own.HasSubnets():
		fault = cmp.Or(a.view.Trouble, errNoLease)
	}
	if claim := a.planner.claim; claim.Backend != "" && a.planner.inputs.listed {
		claim.Ready = fault == nil
		a.backends.Describe(&claim)
		a.claimed = claim
		a.options.Store.Publish(claim)
	}
	if fault == nil && !a.view.Published {
		return cmp.Or(a.view.Trouble, errNotPublished)
	}
	return fault
}

// apply makes the kernel, and all that follows the plan, agree with it.
func (a *Agent) apply() error {
	pass, start := &a.pass, time.Now()
	pass.Listed, pass.Unleased = a.view.Listed, a.view.Unleased
	unsaved := a.report("backend change", a.backends.Choose(pass))
	pass.Peers, pass.Changed = a.peers.Settle()
	for _, change := range pass.Changed {
		if change.Old != nil {
			a.kernel.Withdraw(change.Old.Plan.Entries)
		}
	}
	for _, change := range pass.Changed {
		if change.New != nil {
			a.kernel.Want(change.New.Plan.Entries)
		}
		if delete(a.windowsPeers, change.PeerKey); change.New != nil && change.New.Lease.Windows {
			a.windowsPeers[change.PeerKey] = true
		}
	}

	a.planner.backstops.sync(a.kernel, pass)

	fault := a.report("devices", a.kernel.SyncDevices(pass.Listed))
	pass.Host = a.kernel.Host()
	complete, err := a.backends.Sync(pass)
	fault = cmp.Or(fault, a.report("backend", err))
	unrouted := a.report("routes", a.syncEntries(pass.Listed && complete))
	fault = cmp.Or(fault, unrouted)
	if !complete {
		fault = cmp.Or(fault, errLearning)
	}

	pass.Links = a.kernel.TakeLinkChanges()
	a.endpoints.Update(pass)
	unprepared := a.syncSubsystems()
	a.backends.Finish(pass, pass.Listed && complete && unrouted == nil, unprepared == nil && unsaved == nil)
	fault = cmp.Or(fault, unprepared, unsaved)
	if unsaved == nil { // Otherwise the saved lease has the only record of the old backend.
		fault = cmp.Or(fault, a.report("saved lease", a.saveLease(pass)))
	}
	if pass.Replanned || len(pass.Changed) > 0 {
		a.metrics.convergence.Observe(time.Since(start).Seconds())
	}
	pass.Replanned, pass.Changed = false, nil
	return fault
}

// syncEntries writes routes, neighbours and FDB entries. What the kernel
// refuses of a peer's is that peer's problem, not the node's.
func (a *Agent) syncEntries(prune bool) error {
	refusalsChanged, err := a.kernel.SyncEntries(prune)
	if refusalsChanged || len(a.refused) > 0 && len(a.pass.Changed) > 0 {
		a.reportRefusals()
	}
	return cmp.Or(err, a.kernel.Check(a.planner.ownRoutes))
}

func (a *Agent) reportRefusals() {
	refused := map[model.PeerKey]bool{}
	for key, peer := range a.pass.Peers {
		if err := a.kernel.Check(peer.Plan.Entries); err != nil && !errors.Is(err, kernel.ErrPending) {
			refused[key] = true
			a.journal.Report(key.Subject()+" entries", err)
		}
	}
	for key := range a.refused {
		if !refused[key] {
			a.journal.Report(key.Subject()+" entries", nil)
		}
	}
	a.refused = refused
}

// report tells the journal how a step went, and returns its error under its name.
func (a *Agent) report(step string, err error) error {
	if errors.Is(err, journal.ErrBackingOff) {
		return err // The journal has said so, once.
	}
	a.journal.Report(step, err)
	if err != nil {
		return fmt.Errorf("%s: %w", step, err)
	}
	return nil
}
