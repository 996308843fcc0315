package nft

import (
	"cmp"
	"maps"
	"slices"

	"github.com/google/nftables"
)

// members is a set's wanted elements, and how they differ from the kernel's.
type members struct {
	set Set
	// verdicts holds nil for an element without one, as most are.
	verdicts map[Value]*Verdict
	inKernel bool
	// former holds what the kernel has for each key that changed.
	former map[Value]membership
}

type membership struct {
	verdict Verdict
	present bool
}

func newMembers(set Set) *members {
	verdicts := make(map[Value]*Verdict, len(set.Elements))
	set.Elements = nil
	return &members{set: set, verdicts: verdicts}
}

func (m *members) lookup(key Value) membership {
	verdict, present := m.verdicts[key]
	if verdict == nil {
		return membership{present: present}
	}
	return membership{*verdict, true}
}

// note keeps former right, just before a key's membership becomes next.
func (m *members) note(key Value, next membership) {
	if !m.inKernel {
		return
	}
	former, changed := m.former[key]
	if !changed {
		former = m.lookup(key)
	}
	if former == next {
		delete(m.former, key)
		return
	}
	if m.former == nil {
		m.former = map[Value]membership{}
	}
	m.former[key] = former
}

func (m *members) add(element Element) {
	if m.set.Source != nil {
		m.toggle(element.key, membership{})
		return
	}
	m.note(element.key, membership{element.verdict, true})
	if m.verdicts[element.key] = nil; element.verdict != (Verdict{}) {
		m.verdicts[element.key] = new(element.verdict)
	}
}

func (m *members) remove(key Value) {
	if m.set.Source != nil {
		m.toggle(key, membership{present: true})
		return
	}
	m.note(key, membership{})
	delete(m.verdicts, key)
}

// toggle notes a change in a set that has a Source. A second one undoes the first.
func (m *members) toggle(key Value, former membership) {
	if _, changed := m.former[key]; changed || !m.inKernel {
		delete(m.former, key)
		return
	}
	if m.former == nil {
		m.former = map[Value]membership{}
	}
	m.former[key] = former
}

func (m *members) replace(elements []Element) {
	if len(m.verdicts) > 0 {
		kept := make(map[Value]bool, len(elements))
		for _, element := range elements {
			kept[element.key] = true
		}
		for key := range m.verdicts {
			if !kept[key] {
				m.remove(key)
			}
		}
	}
	for _, element := range elements {
		m.add(element)
	}
}

// byBounds reports whether the kernel holds the set as a sorted row of starts
// and ends, in which no element stands alone.
func (m *members) byBounds() bool { return m.set.Interval && len(m.set.Key.parts) == 1 }

func (m *members) writeAll(tx *transaction, name string) {
	tx.addSet(name, m.set)
	tx.addElements(name, m.encodeAll)
}

func (m *members) writeChanges(tx *transaction, name string) {
	if len(m.former) == 0 {
		return
	}
	if m.byBounds() {
		tx.flushSet(name)
		tx.addElements(name, m.encodeAll)
		return
	}
	tx.deleteElements(name, func(yield func(nftables.SetElement) bool) {
		for key, former := range m.former {
			if former.present && !yield(m.encode(key, Verdict{})) {
				return
			}
		}
	})
	tx.addElements(name, func(yield func(nftables.SetElement) bool) {
		for key, former := range m.former {
			next := m.lookup(key)
			if m.set.Source != nil {
				next.present = !former.present
			}
			if next.present && !yield(m.encode(key, next.verdict)) {
				return
			}
		}
	})
}

func (m *members) encode(key Value, verdict Verdict) nftables.SetElement {
	element := nftables.SetElement{Key: []byte(key.low)}
	if m.set.Interval && !m.byBounds() {
		element.KeyEnd = []byte(key.high)
	}
	if verdict != (Verdict{}) {
		element.VerdictData = verdict.expr()
	}
	return element
}

func (m *members) encodeAll(yield func(nftables.SetElement) bool) {
	switch {
	case m.set.Source != nil:
		m.set.Source(func(element Element) bool { return yield(element.encode()) })
	case m.byBounds():
		m.encodeBounds(yield)
	default:
		for key := range m.verdicts {
			if !yield(m.encode(key, m.lookup(key).verdict)) {
				return
			}
		}
	}
}

func (m *members) encodeBounds(yield func(nftables.SetElement) bool) {
	keys := slices.SortedFunc(maps.Keys(m.verdicts), func(a, b Value) int { return cmp.Compare(a.low, b.low) })
	for i := 0; i < len(keys); {
		first, high := keys[i], keys[i].high
		for i++; !m.set.Verdicts && i < len(keys) && keys[i].low <= high; i++ {
			high = max(high, keys[i].high)
		}
		end, bounded := successor(high)
		if !yield(m.encode(first, m.lookup(first).verdict)) || bounded && !yield(nftables.SetElement{Key: end, IntervalEnd: true}) {
			return
		}
	}
}

// successor returns the big-endian number after n, unless n is the greatest.
func successor(n string) (next []byte, exists bool) {
	next = []byte(n)
	for i := len(next) - 1; i >= 0; i-- {
		if next[i]++; next[i] != 0 {
			return next, true
		}
	}
	return nil, false
}
