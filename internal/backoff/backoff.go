// Package backoff paces the retries of loops that never give up, so that
// thousands of agents don't return to a server at the same moment.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	first   = 100 * time.Millisecond
	longest = 5 * time.Second
)

// A Backoff counts failures in a row. Its zero value has seen none.
type Backoff struct{ limit time.Duration }

// Next records a failure, and returns how long to pause: a random time that
// doubles with each failure, up to a few seconds.
func (b *Backoff) Next() time.Duration {
	b.limit = min(max(2*b.limit, first), longest)
	return b.limit/2 + rand.N(b.limit/2)
}

// Reset records a success.
func (b *Backoff) Reset() { b.limit = 0 }

// Sleep pauses for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
