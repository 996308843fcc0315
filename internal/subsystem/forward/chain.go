package forward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"twill/internal/flannel"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// repairKind is the journal's word for twill's rules in iptables.
const repairKind = "iptables"

// A chain keeps pod traffic accepted in one flavour's FORWARD. The work is a job,
// because an iptables process waits for a lock that kube-proxy holds.
type chain struct {
	flavor  xtables.Flavor
	name    string
	conn    *nft.Conn
	journal *journal.Journal
	watch   *xtables.Watch
	job     *job.Job
	custom  *flannel.CustomRules

	networks subnet.Networks
	// due says that a run is needed. It stays set while the journal wants a pause.
	due       bool
	submitted time.Time
	// settled says that the networks have been applied, so that a change is a repair.
	settled bool
	// drops says that the policy was DROP when the last run was submitted.
	drops bool

	// edited says that a run has changed the chain since the last poll.
	edited atomic.Bool

	// The rest belongs to the job.
	program *xtables.Program
	// opened says that twill's rules have been in the chain.
	opened bool
}

func newChain(flavor xtables.Flavor, custom *flannel.CustomRules, env subsystem.Env) *chain {
	c := &chain{
		flavor: flavor, name: flavor.String() + " FORWARD", conn: env.Nftables, journal: env.Journal,
		watch: flavor.Watch(env.Nftables, "filter", nft.Forward, flannel.ForwardChain), job: env.Jobs.New(), custom: custom,
	}
	c.job.Backoff = xtables.RetryPace
	return c
}

// sync submits a run if the chain or the plan has changed.
func (c *chain) sync(networks subnet.Networks, pass *model.Pass) {
	if pass.Tick || pass.Replanned {
		if c.edited.Swap(false) {
			c.watch.Forget()
		}
		c.journal.Report(c.name+" watch", c.watch.Poll())
	}
	if pass.Replanned && !slices.Equal(networks.Of(c.flavor.Family), c.networks) {
		c.networks, c.settled, c.due = networks.Of(c.flavor.Family), false, true
	}
	c.due = c.due || pass.Tick && c.flavor.Legacy && c.custom.UsedIn(c.flavor) && time.Since(c.submitted) > xtables.LegacyInterval
	// With nothing to keep open, only what an earlier agent left is removed.
	if c.watch.Changed() && (!c.settled || len(c.networks) > 0) {
		c.due = true
	}
	if c.due && c.journal.MayRepair(repairKind, c.name) {
		c.due, c.drops, c.submitted = false, c.watch.Drops(), time.Now()
		if needed, err := c.needed(); needed || err != nil || c.job.Busy() {
			c.job.Restart(c.work(c.networks, c.settled, c.drops))
		}
	}
}

func (c *chain) work(networks subnet.Networks, isRepair, drops bool) job.Work {
	return func(context.Context) error {
		// A chain that kube-proxy has just made lacks our rules, and harms nobody.
		harmful := c.opened || drops
		fault, err := c.open(networks)
		if fault != "" {
			c.edited.Store(true)
		}
		if err == nil && fault != "" && isRepair && harmful {
			c.journal.Repaired(repairKind, c.name, fault)
		}
		if errors.Is(err, xtables.ErrNoProgram) && (!drops || len(networks) == 0) {
			return nil
		}
		return err
	}
}

// result returns what keeps the node from being ready. A failure that is not
// known to stop pod traffic is only reported.
func (c *chain) result() error {
	busy := c.job.Busy()
	err := c.job.Err()
	if busy && err == nil && !c.settled {
		return fmt.Errorf("%w for %s", journal.ErrWaiting, c.flavor)
	}
	c.settled = c.settled || !busy && !c.due
	switch {
	case c.due:
		return journal.ErrBackingOff
	case err != nil && c.drops && len(c.networks) > 0:
		c.journal.Report(c.name, nil)
		return fmt.Errorf("the policy of %s is DROP, and twill cannot open it: %w; accept %s there yourself, and pass --iptables-forward-rules=false", c.name, err, c.networks)
	}
	c.journal.Report(c.name, err)
	return nil
}

// open makes FORWARD accept the networks, and says what was wrong, if anything.
func (c *chain) open(networks subnet.Networks) (fault string, err error) {
	if needed, err := c.needed(); !needed {
		return "", err
	}
	if c.program == nil {
		if c.program, err = c.flavor.Open(); err != nil {
			return "", err
		}
	}
	read := c.program.Reader("filter")
	found, err := read("FORWARD")
	if err != nil {
		return "", err
	}
	c.opened = true
	wanted := accepting(networks)
	inFlannels, err := c.prepareFlannels(found, read)
	if err != nil {
		return "", err
	}
	if inFlannels && len(networks) > 0 {
		if fault, err = c.edit(flannel.ForwardChain, read, networks, wanted); err != nil {
			return "", err
		}
		wanted = []xtables.Rule{ownRule(flannel.ForwardChain)}
	}
	inForward, err := c.edit("FORWARD", read, networks, wanted)
	return cmp.Or(fault, inForward), err
}

// needed reports whether the flavour is in use. After a boot, Flannel's chain is
// needed before anything else has made the table.
func (c *chain) needed() (bool, error) {
	if c.custom.UsedIn(c.flavor) {
		return true, nil
	}
	return c.flavor.Has(c.conn, "filter", "FORWARD")
}

// prepareFlannels reports whether an operator uses Flannel's chain, and then sees that it exists.
func (c *chain) prepareFlannels(forward xtables.Chain, read xtables.Reader) (used bool, err error) {
	exists := slices.ContainsFunc(forward.Rules, leadsToFlannels)
	if !exists && !c.custom.UsedIn(c.flavor) {
		return false, nil
	}
	if !exists {
		if exists, err = c.program.ChainExists("filter", flannel.ForwardChain); err == nil && !exists {
			err = c.program.NewChain("filter", flannel.ForwardChain)
		}
		if err != nil {
			return false, err
		}
	}
	found, err := read(flannel.ForwardChain)
	if err == nil {
		err = c.custom.Note(c.flavor, found.Rules)
	}
	return c.custom.UsedIn(c.flavor), err
}

// edit leaves just the wanted rules of twill's in a chain.
func (c *chain) edit(name string, read xtables.Reader, networks subnet.Networks, wanted []xtables.Rule) (fault string, err error) {
	found, err := read(name)
	if err != nil {
		return "", err
	}
	edit := planEdit(found, read, networks, wanted)
	for i, rule := range edit.insert {
		fault = "pod traffic was not accepted"
		if err := c.program.Insert("filter", name, edit.position+i+1, rule...); err != nil {
			return "", err
		}
	}
	for _, number := range slices.Backward(edit.unreachable) {
		// By number, because its copy further up must stay. See that it is still ours.
		number += len(edit.insert) + 1
		line, err := c.program.ListById("filter", name, number)
		if listed := xtables.ParseChain([]string{line}).Rules; err == nil && len(listed) == 1 && isOwn(listed[0]) {
			err = c.program.DeleteById("filter", name, number)
		}
		if err != nil {
			return "", err
		}
	}
	for _, rule := range edit.remove {
		if err := c.program.Delete("filter", name, rule...); err != nil {
			return "", err
		}
	}
	return fault, nil
}
