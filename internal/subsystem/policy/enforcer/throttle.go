package enforcer

import (
	"sync"
	"time"
)

// A run that follows a change of policy costs more the more policies there are. So
// in a burst of changes the job rests between runs, and takes several changes at once.
const (
	restFactor = 15
	maxRest    = 250 * time.Millisecond
)

// A throttle puts off wake-ups that come soon after a run. It is safe for concurrent use.
type throttle struct {
	wake func()

	mu        sync.Mutex
	restUntil time.Time
	waiting   bool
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
	if t.waiting {
		return
	}
	t.waiting = true
	time.AfterFunc(time.Until(t.restUntil), func() {
		t.mu.Lock()
		t.waiting = false
		t.mu.Unlock()
		t.wake()
	})
}
