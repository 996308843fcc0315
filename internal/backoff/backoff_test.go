package backoff

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"
)

func TestPausesDoubleUpToTheLimit(t *testing.T) {
	pace := Backoff{Min: time.Second, Max: 5 * time.Second}
	for range 2 {
		for _, limit := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second, 5 * time.Second, 5 * time.Second} {
			if pause := pace.Next(); pause < limit/2 || pause > limit {
				t.Errorf("paused for %s, want %s to %s", pause, limit/2, limit)
			}
		}
		pace.Reset()
	}
}

func TestRetryReturnsTheLastError(t *testing.T) {
	for name, c := range map[string]struct {
		attempts, failures int
		timeout            time.Duration
		want               string
	}{
		"success":     {0, 9, time.Hour, "<nil>"},
		"no attempts": {3, 9, time.Hour, "failure 3"},
		"no time":     {0, 9, time.Millisecond, "failure 1"},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), c.timeout)
			defer cancel()
			calls := 0
			err := Retry(ctx, Backoff{}, c.attempts, func() error {
				if calls++; calls > c.failures {
					return nil
				}
				return fmt.Errorf("failure %d", calls)
			})
			if fmt.Sprint(err) != c.want {
				t.Errorf("%s: got %v, want %s", name, err, c.want)
			}
		})
	}
}
