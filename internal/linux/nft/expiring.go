package nft

import (
	"iter"
	"slices"
	"time"

	"github.com/google/nftables"
)

// Expiring returns the element as one that the kernel removes after a time, in a set that Expires.
func (e Element) Expiring(after time.Duration) Element {
	e.timeout = max(after, time.Millisecond)
	return e
}

// Commented returns the element with a comment, of at most 128 bytes and with no quotes.
func (e Element) Commented(comment string) Element {
	e.comment = comment
	return e
}

func (e Element) encode() nftables.SetElement {
	return nftables.SetElement{Key: []byte(e.key.low), Timeout: e.timeout, Comment: e.comment}
}

// An Edit changes sets that have a Source, at once and from any goroutine. Change
// what the Source yields first: a Table on the same Conn then cannot undo the edit.
type Edit struct {
	// Each holds elements by the name of their set. Add is for keys that are new,
	// and Replace and Remove for those that may or may not be there.
	Add, Replace, Remove map[string][]Element
}

// Edit makes an edit in one transaction.
func (c *Conn) Edit(id ID, edit Edit) error {
	encode := func(elements []Element) iter.Seq[nftables.SetElement] {
		encoded := make([]nftables.SetElement, len(elements))
		for i, element := range elements {
			encoded[i] = element.encode()
		}
		return slices.Values(encoded)
	}
	write := func(tx *transaction) {
		// The kernel refuses to delete what is missing, and before Linux 6.12 to change a timeout.
		for _, sets := range []map[string][]Element{edit.Remove, edit.Replace} {
			for name, elements := range sets {
				keys := make([]Element, len(elements))
				for i, element := range elements {
					keys[i].key = element.key
				}
				slices.SortFunc(keys, compareElements)
				keys = slices.Compact(keys)
				tx.addElements(name, encode(keys))
				tx.deleteElements(name, encode(keys))
			}
		}
		for _, sets := range []map[string][]Element{edit.Replace, edit.Add} {
			for name, elements := range sets {
				tx.addElements(name, encode(elements))
			}
		}
	}
	err := c.transact(id, write)
	if IsMissing(err) {
		// An element may have expired between its addition and its deletion.
		err = c.transact(id, write)
	}
	return err
}

// A Listed is an element as the kernel lists it.
type Listed struct {
	// Key has the fields of a Concat in a row, each padded to four bytes.
	Key     []byte
	Left    time.Duration
	Comment string
}

// List returns the elements of a set without intervals. A missing set has none.
func (c *Conn) List(id ID, set string) (listed []Listed, err error) {
	err = c.Do(func(conn *nftables.Conn) error {
		found, err := conn.GetSetElements(&nftables.Set{Table: id.table(), Name: set})
		for _, element := range found {
			listed = append(listed, Listed{element.Key, element.Expires, element.Comment})
		}
		return err
	})
	if IsMissing(err) {
		return nil, nil
	}
	return listed, err
}
