package enforcer

import (
	"sync"
	"time"
)

// A run that follows a change of policy costs more the more policies there are. So
// in a burst of changes the job rests between runs, and takes several changes at once.
const (
	restFactor = 15
	maxRest    = 500 * time.Millisecond
	// burstGap ends a burst. No change waits longer than a quarter of its burst has lasted.
	burstGap = time.Second
)

// A throttle puts off wake-ups that come soon after a run. It is safe for concurrent use.
type throttle struct {
	wake func()

	mu                      sync.Mutex
	restUntil               time.Time
	waiting                 bool
	burstStart, lastRequest time.Time
}

// ran notes a run that has just ended.
func (t *throttle) ran(start time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.restUntil = time.Now().Add(min(restFactor*time.Since(start), maxRest))
}

// request calls wake once the rest is over.
func (t *throttle) request() {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	if now.Sub(t.lastRequest) > burstGap {
		t.burstStart = now
	}
	if t.lastRequest = now; t.waiting {
		return
	}
	t.waiting = true
	time.AfterFunc(min(t.restUntil.Sub(now), now.Sub(t.burstStart)/4), func() {
		t.mu.Lock()
		t.waiting = false
		t.mu.Unlock()
		t.wake()
	})
}
