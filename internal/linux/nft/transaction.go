package nft

import (
	"errors"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
)

// elementsPerMessage keeps a list of the largest elements within the 64 KiB
// that a netlink attribute can hold.
const elementsPerMessage = 128

// A transaction collects changes to one table. They take effect together or not at all.
type transaction struct {
	conn  *nftables.Conn
	table *nftables.Table
	sets  uint32
	err   error
}

func (tx *transaction) check(err error) { tx.err = errors.Join(tx.err, err) }

func (tx *transaction) chain(name string) *nftables.Chain {
	return &nftables.Chain{Table: tx.table, Name: name}
}

func (tx *transaction) set(name string) *nftables.Set {
	return &nftables.Set{Table: tx.table, Name: name}
}

func (tx *transaction) addTable() { tx.conn.AddTable(tx.table) }

// deleteTable succeeds whether or not the table exists.
func (tx *transaction) deleteTable() {
	tx.addTable()
	tx.conn.DelTable(tx.table)
}

// flushTable removes every rule. It succeeds whether or not the table exists.
func (tx *transaction) flushTable() {
	tx.addTable()
	tx.conn.FlushTable(tx.table)
}

// emptyTable leaves a table that holds at most the given chains, without
// rules, the maps among the given sets, without elements, and the given counters.
func (tx *transaction) emptyTable(chains map[string]Chain, sets map[string]*members, counters map[string]int) {
	tx.addTable()
	tables, err := tx.conn.ListTablesOfFamily(tx.table.Family)
	tx.check(err)
	if !slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == tx.table.Name }) {
		return
	}
	tx.conn.FlushTable(tx.table)

	foundSets, err := tx.conn.GetSets(tx.table)
	tx.check(err)
	for _, set := range foundSets {
		// A packet that is still on its way through the old rules would find a
		// deleted map empty, and finds the new elements in one that is kept.
		if set.IsMap && sets[set.Name] != nil {
			tx.flushSet(set.Name)
		} else if !set.Anonymous {
			tx.deleteSet(set.Name, set.IsMap)
		}
	}
	foundChains, err := tx.conn.ListChainsOfTableFamily(tx.table.Family)
	tx.check(err)
	for _, found := range foundChains {
		if chain, kept := chains[found.Name]; found.Table.Name == tx.table.Name && (!kept || chain.Hook != hookOf(found)) {
			tx.deleteChain(found.Name)
		}
	}
	foundCounters, err := readCounters(tx.conn, tx.table)
	tx.check(err)
	for name := range foundCounters {
		if counters[name] == 0 {
			tx.deleteCounter(name)
		}
	}
}

func hookOf(chain *nftables.Chain) Hook {
	if chain.Hooknum == nil || chain.Priority == nil {
		return Hook{}
	}
	return Hook{chain.Type, Point(*chain.Hooknum), int32(*chain.Priority)}
}

func (tx *transaction) addChain(name string, hook Hook) {
	chain := tx.chain(name)
	if hook != (Hook{}) {
		chain.Type, chain.Policy = hook.kind, new(nftables.ChainPolicyAccept)
		chain.Hooknum, chain.Priority = new(nftables.ChainHook(hook.point)), new(nftables.ChainPriority(hook.priority))
	}
	tx.conn.AddChain(chain)
}

func (tx *transaction) flushChain(name string)  { tx.conn.FlushChain(tx.chain(name)) }
func (tx *transaction) deleteChain(name string) { tx.conn.DelChain(tx.chain(name)) }

func (tx *transaction) addRules(chain string, rules []Rule) {
	for _, rule := range rules {
		tx.conn.AddRule(&nftables.Rule{Table: tx.table, Chain: tx.chain(chain), Exprs: rule.compile(Family(tx.table.Family))})
	}
}

func (tx *transaction) addCounter(name string) {
	tx.conn.AddObj(&nftables.CounterObj{Table: tx.table, Name: name})
}

func (tx *transaction) deleteCounter(name string) {
	tx.conn.DeleteObject(&nftables.CounterObj{Table: tx.table, Name: name})
}

func (tx *transaction) addSet(name string, set Set) {
	tx.sets++
	declared := &nftables.Set{
		Table: tx.table, Name: name, ID: tx.sets, KeyType: set.Key.datatype(),
		Interval: set.Interval, Concatenation: set.Interval && len(set.Key.parts) > 1,
		IsMap: set.Verdicts, DataType: nftables.TypeVerdict, Counter: set.Counters,
		Dynamic: set.Timeout != 0, HasTimeout: set.Timeout != 0, Timeout: set.Timeout, Size: set.Size,
	}
	if first := set.Key.parts[0]; len(set.Key.parts) == 1 && (first.inHostOrder() || first.datatype == nftables.TypeIFName) {
		declared.KeyByteOrder = binaryutil.NativeEndian // Only so that nft lists it right.
	}
	tx.check(tx.conn.AddSet(declared, nil))
}

func (tx *transaction) flushSet(name string) { tx.conn.FlushSet(tx.set(name)) }

func (tx *transaction) deleteSet(name string, isMap bool) {
	if isMap {
		// Before Linux 6.4, a deleted map holds on to its chains until the commit.
		tx.flushSet(name)
	}
	tx.conn.DelSet(tx.set(name))
}

func (tx *transaction) addElements(set string, elements []nftables.SetElement) {
	for chunk := range slices.Chunk(elements, elementsPerMessage) {
		tx.check(tx.conn.SetAddElements(tx.set(set), chunk))
	}
}

func (tx *transaction) deleteElements(set string, elements []nftables.SetElement) {
	for chunk := range slices.Chunk(elements, elementsPerMessage) {
		tx.check(tx.conn.SetDeleteElements(tx.set(set), chunk))
	}
}
