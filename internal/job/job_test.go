package job_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"twill/internal/job"
)

var errFailed = errors.New("failed")

func TestOnlyTheLatestWorkWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, release := job.NewRunner(t.Context(), func() {}).New(), make(chan struct{})
		var ran []int
		for i := range 4 {
			j.Submit(func(context.Context) error { <-release; ran = append(ran, i); return nil })
		}
		if !j.Busy() {
			t.Error("a running job is not busy")
		}
		close(release)
		synctest.Wait()
		if !slices.Equal(ran, []int{0, 3}) || j.Busy() {
			t.Errorf("ran %v, busy %v; want the first and the last, and then idle", ran, j.Busy())
		}
	})
}

func TestFailedWorkIsTriedAgainWithGrowingPauses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tries, wakes atomic.Int32
		var mended atomic.Bool
		j := job.NewRunner(t.Context(), func() { wakes.Add(1) }).New()
		j.Submit(func(context.Context) error {
			if tries.Add(1); mended.Load() {
				return nil
			}
			return errFailed
		})
		time.Sleep(30 * time.Second)
		synctest.Wait()
		if n := tries.Load(); n < 6 || n > 20 || wakes.Load() < n || !errors.Is(j.Err(), errFailed) || !j.Busy() {
			t.Errorf("%d tries and %d wake-ups in 30 s, with the error %v", n, wakes.Load(), j.Err())
		}
		mended.Store(true)
		time.Sleep(10 * time.Second)
		if j.Err() != nil || j.Busy() {
			t.Errorf("after a success: %v, busy %v", j.Err(), j.Busy())
		}
	})
}

func TestRestartEndsARunAndAPause(t *testing.T) {
	for name, first := range map[string]job.Work{
		"run":   func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
		"pause": func(context.Context) error { return errFailed },
	} {
		synctest.Test(t, func(t *testing.T) {
			j, ran := job.NewRunner(t.Context(), func() {}).New(), false
			j.Submit(first)
			synctest.Wait()
			j.Restart(func(ctx context.Context) error { ran = true; return ctx.Err() })
			synctest.Wait()
			if !ran || j.Err() != nil || j.Busy() {
				t.Errorf("%s: ran %v, error %v, busy %v", name, ran, j.Err(), j.Busy())
			}
		})
	}
}

func TestAChildEndsAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		runner := job.NewRunner(ctx, func() {})
		child, stopChild := runner.Child()
		own, childs := runner.New(), child.New()
		for _, j := range []*job.Job{own, childs} {
			j.Submit(func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })
		}
		stopChild()
		synctest.Wait()
		if !own.Busy() || childs.Busy() || childs.Err() != nil {
			t.Errorf("the parent's is busy: %v; the child's: %v, with %v", own.Busy(), childs.Busy(), childs.Err())
		}
		stop()
		runner.Wait()
		if own.Submit(func(context.Context) error { return nil }); own.Busy() {
			t.Error("work began after the end")
		}
	})
}
