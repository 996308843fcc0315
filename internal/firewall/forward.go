package firewall

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/subnet"
)

const (
	// ownComment marks twill's rules in FORWARD.
	ownComment = "twill pod traffic"
	// iptablesRepair is the journal's word for them.
	iptablesRepair = "iptables"
	// startPatience is how long the first pass waits for iptables, so that the
	// node seldom has to be reported as not ready for it.
	startPatience = 250 * time.Millisecond
)

// An opening keeps pod traffic accepted in one flavour's FORWARD chain, if the
// host has that chain. An accept in our own table cannot overrule a drop there.
type opening struct {
	flavor  xtables.Flavor
	conn    *nft.Conn
	journal *journal.Journal
	tasks   *tasks
	watch   *xtables.ForwardWatch

	task     task
	networks subnet.Networks
	// replanned says that the next run makes a change, not a repair.
	replanned bool
	// firstRun is when the first run began, until it has ended.
	firstRun time.Time
	// drops says that FORWARD's policy was DROP when the last run began.
	drops bool
	// backingOff says that a run is due, but the journal wants a pause.
	backingOff bool

	// edited says that a run has changed the chain since the last poll.
	edited atomic.Bool

	// The rest belongs to the run in progress.
	program *xtables.Program
	// opened says that twill's rules have been in the chain.
	opened bool
}

func newOpening(flavor xtables.Flavor, conn *nft.Conn, repairs *journal.Journal, all *tasks) *opening {
	return &opening{flavor: flavor, conn: conn, journal: repairs, tasks: all, watch: flavor.WatchForward(conn), replanned: true}
}

func (o *opening) name() string { return o.flavor.String() + " FORWARD" }

// start begins a run if the chain or the plan has changed.
func (o *opening) start(networks subnet.Networks, pass *model.Pass) {
	if pass.Tick || pass.Replanned {
		if o.edited.Swap(false) {
			o.watch.Forget()
		}
		o.journal.Report(o.name()+" watch", o.watch.Poll())
	}
	if pass.Replanned && !slices.Equal(networks.Of(o.flavor.Family), o.networks) {
		o.networks, o.replanned, o.task.due = networks.Of(o.flavor.Family), true, true
	}
	// With nothing to keep open, only what an earlier agent left is removed.
	if o.watch.Changed() && (o.replanned || len(o.networks) > 0) {
		o.task.due, o.task.retryAt = true, time.Time{}
	}
	ready := o.task.ready()
	if o.backingOff = ready && !o.journal.MayRepair(iptablesRepair, o.name()); o.backingOff || !ready {
		return
	}
	if o.replanned && o.task.err == nil {
		o.firstRun = time.Now()
	}
	wanted, isRepair, drops := o.networks, !o.replanned, o.watch.Drops()
	o.replanned, o.drops = false, drops
	o.task.start(o.tasks, func() error {
		// A chain that kube-proxy has just made lacks our rules, and harms nobody.
		harmful := o.opened || drops
		fault, err := o.open(wanted)
		if fault != "" {
			o.edited.Store(true)
		}
		if err == nil && fault != "" && isRepair && harmful {
			o.journal.Repaired(iptablesRepair, o.name(), fault)
		}
		return err
	})
}

// collect returns what keeps the node from being ready. A failure that is not
// known to stop pod traffic is only reported.
func (o *opening) collect() error {
	if !o.firstRun.IsZero() {
		if o.task.wait(startPatience - time.Since(o.firstRun)); o.task.running != nil {
			return fmt.Errorf("%w for %s", journal.ErrWaiting, o.flavor)
		}
		o.firstRun = time.Time{}
	}
	err, closed := o.task.err, o.drops && len(o.networks) > 0
	switch {
	case o.backingOff:
		return journal.ErrBackingOff
	case err != nil && closed:
		o.journal.Report(o.name(), nil)
		return fmt.Errorf("the policy of %s is DROP, and twill cannot open it: %w; accept %s there yourself, and pass --iptables-forward-rules=false", o.name(), err, o.networks)
	case errors.Is(err, xtables.ErrNoProgram):
		err = nil
	}
	o.journal.Report(o.name(), err)
	return nil
}

// open makes FORWARD accept the networks, and says what was wrong, if anything.
func (o *opening) open(networks subnet.Networks) (fault string, err error) {
	if exists, err := o.flavor.Has(o.conn, "filter", "FORWARD"); !exists {
		return "", err
	}
	if o.program == nil {
		if o.program, err = o.flavor.Open(); err != nil {
			return "", err
		}
	}
	read := o.program.Reader("filter")
	chain, err := read("FORWARD")
	if err != nil {
		return "", err
	}
	o.opened = true
	edit := planOpening(chain, read, networks)
	for i, rule := range edit.insert {
		fault = "pod traffic was not accepted"
		if err := o.program.Insert("filter", "FORWARD", edit.position+i+1, rule...); err != nil {
			return "", err
		}
	}
	for _, number := range slices.Backward(edit.unreachable) {
		// By number, because its twin further up must stay. See that it is still ours.
		number += len(edit.insert) + 1
		line, err := o.program.ListById("filter", "FORWARD", number)
		if found := xtables.ParseChain([]string{line}).Rules; err == nil && len(found) == 1 && found[0].Comment() == ownComment {
			err = o.program.DeleteById("filter", "FORWARD", number)
		}
		if err != nil {
			return "", err
		}
	}
	for _, rule := range edit.remove {
		if err := o.program.Delete("filter", "FORWARD", rule...); err != nil {
			return "", err
		}
	}
	if slices.ContainsFunc(chain.Rules, flannelForward.owns) {
		err = flannelForward.remove(o.program, false, nil)
	}
	return fault, err
}
