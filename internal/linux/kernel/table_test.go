package kernel

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"twill/internal/journal"
)

// row is an entry of an imaginary table. A negative value is somebody else's.
type row struct{ id, value int }

func (r row) key() int       { return r.id }
func (r row) String() string { return fmt.Sprint(r.id, "=", r.value) }

// model is a table over a kernel that is a map.
type model struct {
	*table[int, row]
	journal *journal.Journal
	kernel  map[int]row
	refuse  map[int]bool
	writes  int
}

func newModel() *model {
	m := &model{kernel: map[int]row{}, refuse: map[int]bool{}, journal: journal.New(slog.New(slog.DiscardHandler))}
	put := func(r row) error {
		if m.writes++; m.refuse[r.id] {
			return errors.New("refused")
		}
		m.kernel[r.id] = r
		return nil
	}
	remove := func(r row) error { m.writes++; delete(m.kernel, r.id); return nil }
	m.table = newTable("row", put, remove, func(r row) bool { return r.value >= 0 })
	return m
}

func (m *model) read() {
	_ = m.observe(true, func(visit func(row)) error {
		for _, r := range m.kernel {
			visit(r)
		}
		return nil
	})
}

func (m *model) sync() {
	m.write(false, m.journal, new(outcome))
	m.write(true, m.journal, new(outcome))
}

func TestFallbacksGoInLastAndOutFirst(t *testing.T) {
	m := newModel()
	m.fallback = func(r row) bool { return r.id%2 == 0 }
	var rows []row
	for id := range 20 {
		rows = append(rows, row{id: id})
	}
	checked := func(change func(row) error) func(row) error {
		return func(r row) error {
			if _, hidden := m.kernel[r.id+1]; m.fallback(r) && !hidden {
				t.Errorf("%s stands alone", r)
			}
			return change(r)
		}
	}
	m.put, m.remove = checked(m.put), checked(m.remove)
	m.set(rows...)
	m.sync()
	m.unset(rows...)
	if m.sync(); m.writes != 2*len(rows) {
		t.Errorf("%d writes for %d rows", m.writes, len(rows))
	}
}

// Events alone must be enough: the table reads again only when one contradicts it.
func TestTableConvergesWithTheFewestWrites(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := newModel()
		ids := rapid.IntRange(0, 4)
		event := func(r row, deleted bool) {
			if m.contradicts(r, deleted) {
				m.read()
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"want":     func(t *rapid.T) { m.set(row{ids.Draw(t, "id"), rapid.IntRange(0, 2).Draw(t, "value")}) },
			"withdraw": func(t *rapid.T) { m.unset(row{id: ids.Draw(t, "id")}) },
			"another writes": func(t *rapid.T) {
				r := row{ids.Draw(t, "id"), rapid.IntRange(-2, 2).Draw(t, "value")}
				m.kernel[r.id] = r
				event(r, false)
			},
			"another deletes": func(t *rapid.T) {
				if r, present := m.kernel[ids.Draw(t, "id")]; present {
					delete(m.kernel, r.id)
					event(r, true)
				}
			},
			"sync": func(t *rapid.T) {
				want, needed := map[int]row{}, 0
				for id, w := range m.want {
					want[id] = *w.entry
				}
				for id, r := range m.kernel {
					if _, wanted := want[id]; !wanted && r.value < 0 {
						want[id] = r
					} else if !wanted {
						needed++
					}
				}
				for id, r := range want {
					if found, present := m.kernel[id]; !present || found != r {
						needed++
					}
				}
				m.writes, m.journal = 0, journal.New(slog.New(slog.DiscardHandler))
				if m.sync(); !maps.Equal(m.kernel, want) || m.writes != needed {
					t.Fatalf("%d writes gave %v; want %d writes to give %v", m.writes, m.kernel, needed, want)
				}
			},
		})
	})
}

func TestARefusedEntryDelaysNoOtherAndIsRetriedEverMoreRarely(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newModel()
		m.refuse[1] = true
		m.set(row{1, 1})
		m.set(row{2, 2})
		if m.sync(); m.check(row{1, 1}) == nil || m.check(row{2, 2}) != nil {
			t.Fatalf("the kernel holds %v", m.kernel)
		}
		for range 600 {
			time.Sleep(100 * time.Millisecond)
			m.sync()
		}
		if m.writes > 12 {
			t.Errorf("%d writes in a minute", m.writes)
		}
		m.refuse[1] = false
		time.Sleep(lastRetry)
		if m.sync(); m.check(row{1, 1}) != nil {
			t.Error("the entry was never tried again")
		}
	})
}
