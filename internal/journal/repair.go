package journal

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	// An object that needs more than freeRepairs, each within quietTime of
	// the one before, is contested.
	freeRepairs = 10
	quietTime   = 5 * time.Second
	firstPause  = time.Second
	longPause   = 30 * time.Second

	// keptRepairs is how many repairs Repairs returns.
	keptRepairs = 20
)

// ErrBackingOff is what to return from a pass that left something unrepaired
// because MayRepair said no. The journal has already reported why.
var ErrBackingOff = errors.New("backing off, because another program keeps undoing a repair")

// A Repair is one thing that was found wrong and put right. When many of one
// kind go wrong together, the first stands for them all.
type Repair struct {
	Time time.Time `json:"time"`
	// Kind is one of a few fixed words, such as "route": it is a metric label.
	Kind   string `json:"kind"`
	Object string `json:"object"`
	Fault  string `json:"fault"`
	Count  int    `json:"count"`
}

type object struct{ kind, name string }

// A streak is a run of repairs to one object.
type streak struct {
	repairs int
	// next is the earliest time for another repair.
	next time.Time
}

type repairLog struct {
	pending []Repair
	latest  []Repair
	totals  map[string]uint64
	streaks map[object]streak
	// contested counts, by kind, the streaks that are longer than freeRepairs.
	contested map[string]int
}

func newRepairLog() repairLog {
	return repairLog{totals: map[string]uint64{}, streaks: map[object]streak{}, contested: map[string]int{}}
}

// MayRepair reports whether to repair an object now. It says no, for a pause
// that grows, while another program keeps undoing the repair; ask again on a
// later pass.
func (j *Journal) MayRepair(kind, name string) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return !time.Now().Before(j.repairs.streaks[object{kind, name}].next)
}

// Repaired records that an object had a fault, such as "missing", and no longer has.
func (j *Journal) Repaired(kind, name, fault string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	now, r := time.Now(), &j.repairs
	r.totals[kind]++

	s := r.streaks[object{kind, name}]
	s.repairs++
	s.next = now
	if excess := s.repairs - freeRepairs; excess > 0 {
		s.next = now.Add(min(firstPause<<min(excess-1, 5), longPause))
	}
	r.streaks[object{kind, name}] = s
	if s.repairs == freeRepairs+1 {
		if r.contested[kind]++; r.contested[kind] == 1 {
			j.report(contestSubject(kind), fmt.Errorf(
				"another program keeps changing %s %s; find it with `ip monitor` or `nft monitor`, and make it leave twill's state alone", kind, name))
		}
	}
	if s.repairs > freeRepairs {
		return
	}
	if i := slices.IndexFunc(r.pending, func(p Repair) bool { return p.Kind == kind }); i >= 0 {
		r.pending[i].Count++
		return
	}
	r.pending = append(r.pending, Repair{Time: now, Kind: kind, Object: name, Fault: fault, Count: 1})
}

func contestSubject(kind string) string { return "contested " + kind }

// Flush ends a pass. It logs the pass's repairs, one line for each kind, and
// forgets objects that have needed no repair for a while.
func (j *Journal) Flush() {
	j.mu.Lock()
	defer j.mu.Unlock()
	r := &j.repairs
	for _, repair := range r.pending {
		j.log.Warn("repaired", "kind", repair.Kind, "object", repair.Object, "fault", repair.Fault, "count", repair.Count)
	}
	r.latest = append(r.latest, r.pending...)
	r.latest = r.latest[max(0, len(r.latest)-keptRepairs):]
	r.pending = nil

	quietSince := time.Now().Add(-quietTime)
	for o, s := range r.streaks {
		if s.next.After(quietSince) {
			continue
		}
		delete(r.streaks, o)
		if s.repairs > freeRepairs {
			if r.contested[o.kind]--; r.contested[o.kind] == 0 {
				j.report(contestSubject(o.kind), nil)
			}
		}
	}
}

// Repairs returns the latest repairs, oldest first, and the total for each kind.
func (j *Journal) Repairs() (latest []Repair, totals map[string]uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.repairs.latest), maps.Clone(j.repairs.totals)
}
