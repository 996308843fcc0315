package nft

import (
	"fmt"
	"sync/atomic"

	"twill/internal/journal"
)

// repairKind is the journal's word for a table.
const repairKind = "nftables"

// A Table owns one of the kernel's tables. Its methods only note what is
// wanted, at a cost that follows their arguments, until Commit makes it so.
// They belong to one goroutine, and keep the rules that they are given.
type Table struct {
	// RepairAtOnce has Commit undo other programs' changes however often they come.
	RepairAtOnce bool

	conn    *Conn
	id      ID
	journal *journal.Journal

	chains map[string]Chain
	sets   map[string]*members
	// counters holds how many rules in the kernel use each named counter.
	counters map[string]int

	// What differs from the kernel. formerChains holds the kernel's version of
	// each such chain, or nil where it has none.
	formerChains map[string]*Chain
	changedSets  map[string]*members
	// unknown says that the kernel's table may hold anything.
	unknown bool

	// disturbance is another program's change that is not yet undone.
	disturbance atomic.Pointer[Change]
}

// Table returns an empty description of a table. The kernel's stays as it is
// until the first Commit, which replaces its content in one transaction.
func (c *Conn) Table(id ID, repairs *journal.Journal) *Table {
	t := &Table{conn: c, id: id, journal: repairs}
	t.reset()
	c.Subscribe(Interest{Table: id}, func(change Change) {
		if change.Lost {
			t.disturbance.CompareAndSwap(nil, &change)
		} else {
			t.disturbance.Store(&change)
		}
	})
	return t
}

func (t *Table) reset() {
	t.chains, t.sets, t.counters = map[string]Chain{}, map[string]*members{}, map[string]int{}
	t.formerChains, t.changedSets = map[string]*Chain{}, map[string]*members{}
	t.unknown = true
}

// Replace describes the whole table. Only what differs reaches the kernel.
func (t *Table) Replace(ruleset Ruleset) {
	for name := range t.chains {
		if _, kept := ruleset.Chains[name]; !kept {
			t.DeleteChain(name)
		}
	}
	for name := range t.sets {
		if _, kept := ruleset.Sets[name]; !kept {
			t.DeleteSet(name)
		}
	}
	for name, chain := range ruleset.Chains {
		t.PutChain(name, chain)
	}
	for name, set := range ruleset.Sets {
		t.PutSet(name, set)
	}
}

// PutChain adds or replaces a chain.
func (t *Table) PutChain(name string, chain Chain) {
	if current, exists := t.chains[name]; exists && current.Equal(chain) {
		return
	}
	t.touchChain(name)
	t.chains[name] = chain
	if former := t.formerChains[name]; former != nil && former.Hook != chain.Hook {
		t.unknown = true
	}
}

// DeleteChain removes a chain, if there is one.
func (t *Table) DeleteChain(name string) {
	if _, exists := t.chains[name]; exists {
		t.touchChain(name)
		delete(t.chains, name)
	}
}

func (t *Table) touchChain(name string) {
	if _, touched := t.formerChains[name]; touched {
		return
	}
	t.formerChains[name] = nil
	if current, exists := t.chains[name]; exists {
		t.formerChains[name] = &current
	}
}

// PutSet adds or replaces a set, with its elements.
func (t *Table) PutSet(name string, set Set) {
	m := t.sets[name]
	if m == nil {
		m = t.changedSets[name] // Deleted since the last commit, perhaps.
	}
	if m == nil || m.set.declaration() != set.declaration() || m.set.Source != nil || set.Source != nil {
		t.unknown = t.unknown || m != nil && m.inKernel
		m = newMembers(set)
	}
	t.sets[name] = m
	m.replace(set.Elements)
	t.touchSet(name, m)
}

// DeleteSet removes a set, if there is one.
func (t *Table) DeleteSet(name string) {
	if m := t.sets[name]; m != nil {
		m.replace(nil)
		delete(t.sets, name)
		t.changedSets[name] = m
	}
}

// Add puts elements in a set that was put before. One with a known key replaces its verdict.
func (t *Table) Add(set string, elements ...Element) {
	m := t.sets[set]
	for _, element := range elements {
		m.add(element)
	}
	t.touchSet(set, m)
}

// Remove takes the elements' keys out of a set that was put before.
func (t *Table) Remove(set string, elements ...Element) {
	m := t.sets[set]
	for _, element := range elements {
		m.remove(element.key)
	}
	t.touchSet(set, m)
}

func (t *Table) touchSet(name string, m *members) {
	if !m.inKernel || len(m.former) > 0 {
		t.changedSets[name] = m
	}
}

// Changed reports whether the description has changed since the last Commit.
func (t *Table) Changed() bool { return len(t.formerChains)+len(t.changedSets) > 0 }

// Commit makes the kernel's table as described, in one transaction, and undoes
// what other programs did to it. With nothing to do it costs nothing, so call
// it on every pass. A table that is described as empty is removed.
func (t *Table) Commit() error { return t.commit(t.writeChanges) }

// CommitInPieces is Commit for when all changed chains and interval sets are new,
// and no packet can reach them. It writes those in several transactions, which is
// quicker, and holds up no other program for long.
func (t *Table) CommitInPieces() error { return t.commit(t.writeInPieces) }

func (t *Table) writeInPieces(tx *transaction) {
	tx.split = func() {
		if tx.err == nil {
			tx.err = tx.send(t.conn.socket)
		}
		if tx.data = tx.data[:0]; tx.err == nil {
			// Let in whoever is waiting for the Conn.
			t.conn.mu.Unlock()
			t.conn.mu.Lock()
		}
	}
	t.writeChanges(tx)
}

func (t *Table) commit(writeChanges func(*transaction)) error {
	disturbance := t.disturbance.Load()
	// Our own changes go through even while a repair has to wait.
	changed := t.Changed()
	switch {
	case disturbance == nil && !changed && !t.unknown:
		return nil
	case disturbance != nil && !changed && !t.RepairAtOnce && !t.journal.MayRepair(repairKind, t.id.String()):
		return journal.ErrBackingOff
	}
	disturbance = t.disturbance.Swap(nil)
	wasWritten := !t.unknown

	empty := len(t.chains)+len(t.sets) == 0
	var err error
	switch {
	case empty:
		t.reset()
		err = t.conn.Delete(t.id)
	case t.unknown || disturbance != nil || t.conn.transact(t.id, writeChanges) != nil:
		err = t.rewrite()
	}
	if t.unknown = err != nil; err != nil {
		return fmt.Errorf("write the nftables table %s: %w", t.id, err)
	}
	t.settle()
	if disturbance != nil && !disturbance.Lost && wasWritten && !empty {
		t.journal.Repaired(repairKind, t.id.String(), disturbance.String())
	}
	return nil
}

// settle notes that the kernel has all that is described.
func (t *Table) settle() {
	for _, m := range t.changedSets {
		m.inKernel, m.former = true, nil
	}
	t.formerChains, t.changedSets = map[string]*Chain{}, map[string]*members{}
}

// rewrite replaces the table's content, whatever it is.
func (t *Table) rewrite() error {
	// Hooks that stay registered see every packet under the old rules or the
	// new. A packet can slip between an old table's hooks and a new one's.
	err := t.conn.transact(t.id, func(tx *transaction) {
		tx.emptyTable(t.chains, t.sets, countersOf(t.chains))
		t.writeAll(tx)
	})
	if err == nil {
		return nil
	}
	// The table holds something that only goes with it.
	return t.conn.transact(t.id, func(tx *transaction) {
		tx.deleteTable()
		tx.addTable()
		t.writeAll(tx)
	})
}

func (t *Table) writeAll(tx *transaction) {
	t.counters = countersOf(t.chains)
	for name := range t.counters {
		tx.addCounter(name)
	}
	for name, chain := range t.chains {
		tx.addChain(name, chain.Hook)
	}
	for name, m := range t.sets {
		m.writeAll(tx, name)
	}
	for name, chain := range t.chains {
		tx.addRules(name, chain.Rules)
	}
}

// writeChanges adds each thing before what refers to it, and deletes it after.
func (t *Table) writeChanges(tx *transaction) {
	counterUses := map[string]int{}
	for name, former := range t.formerChains {
		chain, wanted := t.chains[name]
		if former != nil {
			tx.flushChain(name)
			tallyCounters(counterUses, *former, -1)
		} else if wanted {
			tx.addChain(name, chain.Hook)
		}
		tallyCounters(counterUses, chain, +1)
	}
	for name, uses := range counterUses {
		switch t.counters[name] += uses; t.counters[name] {
		case 0:
			tx.deleteCounter(name)
			delete(t.counters, name)
		case uses:
			tx.addCounter(name)
		}
	}
	for name, m := range t.changedSets {
		wanted := t.sets[name] != nil
		switch {
		case m.inKernel && wanted:
			m.writeChanges(tx, name)
		case m.inKernel:
			tx.deleteSet(name, m.set.Verdicts)
		case wanted:
			m.writeAll(tx, name)
		}
	}
	for name, former := range t.formerChains {
		if chain, wanted := t.chains[name]; wanted {
			tx.addRules(name, chain.Rules)
		} else if former != nil {
			tx.deleteChain(name)
		}
	}
}

func countersOf(chains map[string]Chain) map[string]int {
	uses := map[string]int{}
	for _, chain := range chains {
		tallyCounters(uses, chain, +1)
	}
	return uses
}

func tallyCounters(uses map[string]int, chain Chain, each int) {
	for _, rule := range chain.Rules {
		for _, e := range rule {
			if name, ok := e.(namedCounter); ok {
				uses[string(name)] += each
			}
		}
	}
}
