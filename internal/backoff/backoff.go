// Package backoff is how twill retries: with pauses that double, and that are
// partly random, so that thousands of agents don't return to a server together.
package backoff

import (
	"cmp"
	"context"
	"math/rand/v2"
	"time"
)

const (
	defaultMin = 100 * time.Millisecond
	defaultMax = 5 * time.Second
)

// A Backoff counts failures in a row. Its zero value has seen none.
type Backoff struct {
	// Min bounds the first pause and Max every pause. They default to 100 ms and 5 s.
	Min, Max time.Duration

	limit time.Duration
}

// Next records a failure, and returns how long to pause: between half and all
// of a limit that doubles with each failure.
func (b *Backoff) Next() time.Duration {
	b.limit = min(max(2*b.limit, cmp.Or(b.Min, defaultMin)), cmp.Or(b.Max, defaultMax))
	return b.limit - rand.N(b.limit/2+1)
}

// Reset records a success.
func (b *Backoff) Reset() { b.limit = 0 }

// Retry calls try until it succeeds, ctx ends, or it has failed attempts times.
// Zero attempts is no limit. It returns try's last error.
func Retry(ctx context.Context, pace Backoff, attempts int, try func() error) error {
	for made := 1; ; made++ {
		err := try()
		if err == nil || made == attempts {
			return err
		}
		if Sleep(ctx, pace.Next()); ctx.Err() != nil {
			return err
		}
	}
}

// Sleep pauses for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
