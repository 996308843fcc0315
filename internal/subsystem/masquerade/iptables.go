package masquerade

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"twill/internal/flannel"
	"twill/internal/instance"
	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/linux/nft"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

const repairKind = "iptables"

// iptables moves masquerading into iptables and out again, as exemptions come and go.
type iptables struct {
	conn    *nft.Conn
	journal *journal.Journal
	chain   string
	custom  *flannel.CustomRules
	watches map[xtables.Flavor]*xtables.Watch
	job     *job.Job

	due bool
	// covered says, as of the last run that was submitted, which families can do without iptables.
	covered   [2]bool
	submitted time.Time
	// settled says that a run has succeeded, and that Sync has acted on it.
	settled bool
	// edited says that a run has changed POSTROUTING since the last poll.
	edited atomic.Bool

	mu   sync.Mutex
	last outcome
}

// An outcome is how the runs so far have left iptables.
type outcome struct {
	known bool
	// masquerades says for which families it does. With hasOwn and without that,
	// twill's chain waits for the agent's table to take over.
	masquerades, hasOwn [2]bool
	inLegacy            bool
	// gaps counts the runs that found twill's rules gone.
	gaps int
}

func newIptables(env subsystem.Env) *iptables {
	i := &iptables{conn: env.Nftables, journal: env.Journal, chain: instance.Name(ownChain), watches: map[xtables.Flavor]*xtables.Watch{}, job: env.Jobs.New()}
	var err error
	if i.custom, err = flannel.LoadCustomRules(env.StateDir, "nat", flannel.MasqueradeChain); err != nil {
		env.Log.Warn(err.Error())
	}
	i.job.Backoff = xtables.RetryPace
	for _, flavor := range xtables.Flavors {
		i.watches[flavor] = flavor.Watch(env.Nftables, "nat", nft.Postrouting, i.chain, flannel.MasqueradeChain)
	}
	return i
}

func (i *iptables) outcome() outcome {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.last
}

func (i *iptables) record(o outcome) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.last = o
}

// sync submits a run if anything has changed, and returns the latest outcome.
func (i *iptables) sync(pass *model.Pass, p plan, replanned, tableInForce bool) outcome {
	idle := !i.job.Busy()
	last := i.outcome()
	var allowed, covered [2]bool
	for _, family := range subnet.Families {
		// The reference plugins use iptables whatever Flannel does.
		allowed[family] = p.needed(family) && (!p.families[family] || !pass.Config.NFTablesOnly)
		covered[family] = !p.needed(family) || p.inNftables[family] && tableInForce
		i.due = i.due || covered[family] && !i.covered[family] && last.hasOwn[family]
	}
	i.due = i.watch(pass, allowed) || i.due || replanned || pass.Tick && last.inLegacy && time.Since(i.submitted) > xtables.LegacyInterval
	i.settled = i.settled || idle && last.known && p.inNftables == [2]bool{!last.masquerades[0], !last.masquerades[1]}
	i.journal.Report("masquerading", i.job.Err())
	if !i.due || !i.journal.MayRepair(repairKind, i.chain) {
		return last
	}
	i.due, i.covered, i.submitted = false, covered, time.Now()
	if idle && last.hasOwn == [2]bool{} && !slices.ContainsFunc(xtables.Flavors[:], i.custom.UsedIn) && !i.hostHasNAT() {
		last.known = true
		i.record(last)
		return last
	}
	isRepair := !replanned
	i.job.Restart(func(context.Context) error { return i.run(p, allowed, covered, isRepair) })
	return last
}

// watch reports whether a POSTROUTING that matters has changed.
func (i *iptables) watch(pass *model.Pass, allowed [2]bool) (changed bool) {
	poll := pass.Tick || pass.Replanned
	edited := poll && i.edited.Swap(false)
	for flavor, watch := range i.watches {
		if !allowed[flavor.Family] {
			continue
		}
		if edited {
			watch.Forget()
		}
		if poll && flavor.Legacy {
			i.journal.Report(flavor.String()+" POSTROUTING watch", watch.Poll())
		}
		changed = watch.Changed() || changed
	}
	return changed
}

func (i *iptables) hostHasNAT() bool {
	return slices.ContainsFunc(xtables.Flavors[:], func(flavor xtables.Flavor) bool {
		exists, err := flavor.Has(i.conn, "nat", "POSTROUTING")
		return exists || err != nil
	})
}

// read returns the chains in which twill may masquerade, and the families in which it could not read some.
func (i *iptables) read() (tables [2][]natTable, unread [2]bool, errs error) {
	for _, flavor := range xtables.Flavors {
		// After a boot, Flannel's chain is needed before anything else has made the table.
		if exists, err := flavor.Has(i.conn, "nat", "POSTROUTING"); !exists && !i.custom.UsedIn(flavor) {
			errs = errors.Join(errs, err)
			continue
		}
		program, err := flavor.Open()
		if errors.Is(err, xtables.ErrNoProgram) {
			continue
		}
		var own, flannels natTable
		if err == nil {
			own, flannels, err = readChains(program)
		}
		if err != nil {
			unread[flavor.Family], errs = true, errors.Join(errs, err)
			continue
		}
		tables[flavor.Family] = append(tables[flavor.Family], own)
		if errs = errors.Join(errs, i.custom.Note(flavor, flannels.chain)); i.custom.UsedIn(flavor) {
			tables[flavor.Family] = append(tables[flavor.Family], flannels)
		}
	}
	return tables, unread, errs
}

// run is the job. A family that it cannot read stays where it is, and one that
// it cannot write goes to the agent's table.
func (i *iptables) run(p plan, allowed, covered [2]bool, isRepair bool) error {
	tables, unread, errs := i.read()
	next := i.outcome()
	next.known, next.inLegacy = true, false
	for _, family := range subnet.Families {
		did := next.masquerades[family]
		if did && unread[family] {
			continue
		}
		next.masquerades[family], next.hasOwn[family] = false, false
		intact, others := slices.ContainsFunc(tables[family], natTable.hasJump), tables[family]
		if n := choose(i.conn, others, p.node.Networks.Of(family)); n >= 0 && allowed[family] {
			chosen := others[n]
			others = slices.Delete(others, n, n+1)
			wrote, err := chosen.ensureOwn(p)
			if wrote {
				i.edited.Store(true)
				intact = false
			}
			if wrote && did && isRepair && err == nil {
				i.journal.Repaired(repairKind, chosen.name, "missing or changed in "+chosen.program.String())
			}
			next.masquerades[family], next.hasOwn[family] = err == nil, true
			next.inLegacy, errs = next.inLegacy || chosen.program.Legacy, errors.Join(errs, err)
		}
		if did && !intact {
			next.gaps++
		}
		for _, table := range others {
			if table.hasOwn() && (covered[family] || next.masquerades[family]) {
				errs = errors.Join(errs, table.removeOwn())
			} else if table.hasOwn() {
				next.hasOwn[family] = true
			}
		}
	}
	if i.record(next); errs != nil {
		return fmt.Errorf("exemptions in iptables' nat table may not hold: %w; list their destinations under NoMasquerade", errs)
	}
	return nil
}
