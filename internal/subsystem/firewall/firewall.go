// Package firewall keeps the agent's nftables table, which masquerading and the
// tunnel's filter share. Each describes its part, and one transaction writes them all.
package firewall

import (
	"context"
	"sync/atomic"

	"twill/internal/instance"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/subsystem"
)

// Name starts the names of all twill's tables.
const Name = "twill"

// ID names the table.
func ID() nft.ID { return nft.ID{Family: nft.Inet, Name: instance.Name(Name)} }

// A Table is a subsystem. It belongs after those that describe its parts.
type Table struct {
	subsystem.Base
	table *nft.Table
	wake  func()

	parts []Part
	// stale says that a part has changed since the last commit.
	stale bool
	// gapOpen says that rules are missing, or may have been.
	gapOpen atomic.Bool
	gaps    int
}

// A Part writes one subsystem's rules as they are now.
type Part func(Builder)

// Name implements subsystem.Subsystem.
func (*Table) Name() string { return "firewall" }

// Start implements subsystem.Subsystem.
func (t *Table) Start(env subsystem.Env) (bool, error) {
	t.table, t.wake, t.stale = env.Nftables.Table(ID(), env.Journal), env.Jobs.Wake, true
	// Subscribers hear in order, so the nft.Table knows of a gap before Sync does.
	env.Nftables.Subscribe(nft.Interest{Table: ID()}, func(change nft.Change) {
		if change.Removed || change.Lost {
			t.gapOpen.Store(true)
		}
	})
	exists, err := env.Nftables.Exists(ID())
	t.gapOpen.Store(!exists)
	return true, err
}

// Include adds a part, for good.
func (t *Table) Include(part Part) { t.parts = append(t.parts, part) }

// Changed has the parts written again in this pass.
func (t *Table) Changed() { t.stale = true }

// UpdateSet changes some elements of a set that a part now writes with those
// changes. Unlike Changed, it costs the same whatever the set's size.
func (t *Table) UpdateSet(name string, added, removed []nft.Element) {
	if !t.stale {
		t.table.Remove(name, removed...)
		t.table.Add(name, added...)
	}
}

// InForce reports whether the kernel has had the parts since they last changed.
// A pass follows when that becomes true.
func (t *Table) InForce() bool { return !t.stale }

// Gaps counts the times that the rules were put in place after being missing.
// A pass follows each.
func (t *Table) Gaps() int { return t.gaps }

// Sync implements subsystem.Subsystem. A pod that started without the table
// would have no masquerading, and could send into the tunnel.
func (t *Table) Sync(*model.Pass) error {
	if t.stale {
		t.table.Replace(Build(t.parts...))
	}
	gap := t.gapOpen.Swap(false)
	if err := t.table.Commit(); err != nil {
		t.gapOpen.CompareAndSwap(false, gap)
		return subsystem.HoldPods(err)
	}
	if gap {
		t.gaps++
	}
	if t.stale || gap {
		t.stale = false
		t.wake()
	}
	return nil
}

// Remove implements subsystem.Subsystem. The table outlasts the tunnel that it guards.
func (*Table) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Last(func() error { removal.Tables(ID()); return nil })
	return nil
}
