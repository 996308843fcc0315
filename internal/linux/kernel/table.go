package kernel

import (
	"errors"
	"fmt"
	"iter"
	"time"

	"twill/internal/journal"
)

const (
	firstRetry = 250 * time.Millisecond
	lastRetry  = 30 * time.Second
)

// errNoLink says that an entry's link is missing or down. That is the device's
// problem, not the entry's: it is written as soon as the link is back.
var errNoLink = errors.New("its link is missing or down")

// An entry is a row of a kernel table, with the key that the kernel gives it.
type entry[K comparable] interface {
	comparable
	fmt.Stringer
	key() K
}

// A table tracks one kernel table: what is wanted, and where the kernel
// differs. Keeping only the differences makes a change cost O(1).
type table[K comparable, E entry[K]] struct {
	kind        string
	put, remove func(E) error
	// ours reports whether an entry that nobody wants may be removed.
	ours func(E) bool
	// fallback, if set, picks the entries that others hide. They go in last and out first.
	fallback func(E) bool

	want  map[K]desired[E]
	drift drifts[K, E]
	// pruned says that what earlier agents left is gone, so that any further
	// surplus is somebody's doing.
	pruned bool
	// readings counts the readings that have begun.
	readings int
}

// A desired entry points into a plan, which never changes, rather than copy from it.
type desired[E comparable] struct {
	entry *E
	// seenIn is the last reading that had the entry's key.
	seenIn int
}

// drift is what the kernel holds under a key, where that is not what is wanted.
type drift[E comparable] struct {
	found   E
	present bool
	// fault is set where the kernel changed, rather than the plan.
	fault string

	refusal error
	pause   time.Duration
	retryAt time.Time
}

// drifts holds nil for an entry that is simply not written yet. At the start
// that is every entry, and the agent's memory peaks then.
type drifts[K, E comparable] map[K]*drift[E]

func (m drifts[K, E]) get(key K) (d drift[E], differs bool) {
	held, differs := m[key]
	if held != nil {
		d = *held
	}
	return d, differs
}

func (m drifts[K, E]) put(key K, d drift[E]) {
	if m[key] = nil; d.present || d.fault != "" || d.refusal != nil {
		m[key] = new(d)
	}
}

func newTable[K comparable, E entry[K]](kind string, put, remove func(E) error, ours func(E) bool) *table[K, E] {
	return &table[K, E]{kind: kind, put: put, remove: remove, ours: ours, want: map[K]desired[E]{}, drift: drifts[K, E]{}}
}

// held returns what the kernel is believed to hold under a key.
func (t *table[K, E]) held(key K) (E, bool) {
	if d, differs := t.drift.get(key); differs {
		return d.found, d.present
	}
	if w, wanted := t.want[key]; wanted {
		return *w.entry, true
	}
	return *new(E), false
}

func (t *table[K, E]) set(entries ...E) {
	for i, e := range entries {
		key := e.key()
		found, present := t.held(key)
		t.want[key] = desired[E]{entry: &entries[i]}
		if present && found == e {
			delete(t.drift, key)
		} else {
			t.drift.put(key, drift[E]{found: found, present: present})
		}
	}
}

func (t *table[K, E]) unset(entries ...E) {
	for _, e := range entries {
		key := e.key()
		found, present := t.held(key)
		delete(t.want, key)
		if present && (found == e || t.ours(found)) {
			t.drift.put(key, drift[E]{found: found, present: true})
		} else {
			delete(t.drift, key)
		}
	}
}

// isSurplus reports whether an entry that nobody wants is already due for removal.
func (t *table[K, E]) isSurplus(e E) bool {
	d, _ := t.drift.get(e.key())
	return d.present && d.found == e
}

// surplus yields the entries that are due for removal.
func (t *table[K, E]) surplus() iter.Seq[E] {
	return func(yield func(E) bool) {
		for key, d := range t.drift {
			if _, wanted := t.want[key]; !wanted && d != nil && !yield(d.found) {
				return
			}
		}
	}
}

// contradicts reports whether an event shows the kernel to be other than
// believed. The echo of one of our own writes doesn't.
func (t *table[K, E]) contradicts(e E, deleted bool) bool {
	if found, present := t.held(e.key()); present {
		return deleted || found != e
	}
	_, wanted := t.want[e.key()]
	return !deleted && (wanted || t.ours(e))
}

// observe reads the kernel's table through dump, and holds only what differs
// meanwhile. With countAsRepair, each new difference is somebody else's doing.
func (t *table[K, E]) observe(countAsRepair bool, dump func(visit func(E)) error) error {
	t.readings++
	differing := map[K]E{}
	err := dump(func(found E) {
		// Of several entries with one key, packets take the first.
		key := found.key()
		w, wanted := t.want[key]
		if _, shadowed := differing[key]; shadowed || w.seenIn == t.readings {
			return
		}
		if wanted {
			t.want[key] = desired[E]{w.entry, t.readings}
		}
		if wanted && found != *w.entry || !wanted && (t.ours(found) || t.isSurplus(found)) {
			differing[key] = found
		}
	})
	if err != nil {
		return err
	}

	known := t.drift
	t.drift = drifts[K, E]{}
	note := func(key K, fault string) {
		d, old := known.get(key)
		d.found, d.present = differing[key]
		if countAsRepair && !old {
			d.fault = fault
		}
		d.retryAt = time.Time{} // What changed may be what it was waiting for.
		t.drift.put(key, d)
	}
	for key, w := range t.want {
		if w.seenIn != t.readings {
			note(key, "missing")
		}
	}
	for key, found := range differing {
		switch _, wanted := t.want[key]; {
		case wanted:
			note(key, "changed to "+found.String())
		case t.pruned:
			note(key, "not in the plan")
		default:
			note(key, "")
		}
	}
	return nil
}

// An outcome sums up a round of writes.
type outcome struct {
	// heldBack says that a repair was put off, because it keeps being undone.
	heldBack bool
	// refusalsChanged says that the kernel began or ceased to refuse an entry.
	refusalsChanged bool
}

// write adds or replaces each wanted entry that differs or, with surplus,
// removes each that is not wanted. One that fails delays no other.
func (t *table[K, E]) write(surplus bool, j *journal.Journal, result *outcome) {
	t.pruned = t.pruned || surplus
	if len(t.drift) == 0 {
		return
	}
	t.writeSome(surplus, surplus, j, result)
	t.writeSome(surplus, !surplus, j, result)
	if len(t.drift) == 0 {
		t.drift = drifts[K, E]{} // A map never shrinks, and this one held every entry at the start.
	}
}

// writeSome is write for the fallbacks, or for the rest.
func (t *table[K, E]) writeSome(surplus, fallbacks bool, j *journal.Journal, result *outcome) {
	now := time.Now()
	for key := range t.drift {
		d, _ := t.drift.get(key)
		w, wanted := t.want[key]
		if wanted == surplus || now.Before(d.retryAt) {
			continue
		}
		e, change := d.found, t.remove
		if wanted {
			e, change = *w.entry, t.put
		}
		if fallbacks != (t.fallback != nil && t.fallback(e)) {
			continue
		}
		if d.fault != "" && !j.MayRepair(t.kind, e.String()) {
			result.heldBack = true
			continue
		}
		err := change(e)
		if errors.Is(err, errNoLink) {
			continue
		}
		result.refusalsChanged = result.refusalsChanged || (err == nil) != (d.refusal == nil)
		if err != nil {
			d.refusal = fmt.Errorf("the kernel refuses the %s %s: %w", t.kind, e, err)
			d.pause = min(max(2*d.pause, firstRetry), lastRetry)
			d.retryAt = now.Add(d.pause)
			t.drift.put(key, d)
			continue
		}
		delete(t.drift, key)
		if d.fault != "" {
			j.Repaired(t.kind, e.String(), d.fault)
		}
	}
}

// ErrPending says that an entry is planned but not yet in the kernel.
var ErrPending = errors.New("not in the kernel yet")

// check returns nil if the kernel holds these wanted entries, and otherwise why
// it lacks the first.
func (t *table[K, E]) check(entries ...E) error {
	for _, e := range entries {
		if d, differs := t.drift.get(e.key()); d.refusal != nil {
			return d.refusal
		} else if differs {
			return fmt.Errorf("the %s %s is %w", t.kind, e, ErrPending)
		}
	}
	return nil
}
