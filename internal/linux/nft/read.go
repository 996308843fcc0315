package nft

import (
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Exists reports whether the kernel has a table.
func (c *Conn) Exists(id ID) (exists bool, err error) {
	err = c.Do(func(conn *nftables.Conn) error {
		tables, err := conn.ListTablesOfFamily(id.table().Family)
		for _, table := range tables {
			exists = exists || table.Name == id.Name
		}
		return err
	})
	return exists, err
}

// A Tally is a counter's value.
type Tally struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Counters returns a table's named counters. A missing table has none.
func (c *Conn) Counters(id ID) (counters map[string]Tally, err error) {
	err = c.Do(func(conn *nftables.Conn) error {
		counters, err = readCounters(conn, id.table())
		return err
	})
	return counters, err
}

func readCounters(conn *nftables.Conn, table *nftables.Table) (map[string]Tally, error) {
	objects, err := conn.GetNamedObjects(table)
	counters := map[string]Tally{}
	for _, object := range objects {
		if named, ok := object.(*nftables.NamedObj); ok {
			if counter, ok := named.Obj.(*expr.Counter); ok {
				counters[named.Name] = Tally{counter.Packets, counter.Bytes}
			}
		}
	}
	return counters, err
}

// Elements returns the keys in a set without intervals, each with its counter
// if it has one. The map is nil if there is no such set.
func (c *Conn) Elements(id ID, set string) (elements map[Element]Tally, err error) {
	err = c.Do(func(conn *nftables.Conn) error {
		found, err := conn.GetSetElements(&nftables.Set{Table: id.table(), Name: set})
		if err != nil {
			return err
		}
		elements = make(map[Element]Tally, len(found))
		for _, element := range found {
			var tally Tally
			if element.Counter != nil {
				tally = Tally{element.Counter.Packets, element.Counter.Bytes}
			}
			elements[Key(Bytes(element.Key...))] = tally
		}
		return nil
	})
	if IsMissing(err) {
		return nil, nil
	}
	return elements, err
}

// SetsUsedBy names the sets that a chain's rules look in. A missing chain uses none.
func (c *Conn) SetsUsedBy(id ID, chain string) (sets []string, err error) {
	err = c.Do(func(conn *nftables.Conn) error {
		rules, err := conn.GetRules(id.table(), &nftables.Chain{Name: chain})
		for _, rule := range rules {
			for _, e := range rule.Exprs {
				if lookup, ok := e.(*expr.Lookup); ok {
					sets = append(sets, lookup.SetName)
				}
			}
		}
		return err
	})
	return sets, err
}

// IsMissing reports whether a read failed because there is no such thing. The
// library flattens those errors to text.
func IsMissing(err error) bool {
	return err != nil && strings.HasSuffix(err.Error(), unix.ENOENT.Error())
}
