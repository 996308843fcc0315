package enforcer

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyABurstOfChangesIsThrottled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		wakes := make(chan time.Time, 1000)
		var th throttle
		th.wake = func() {
			th.ran(time.Now().Add(-time.Second))
			wakes <- time.Now()
		}
		th.ran(time.Now().Add(-time.Second))
		asked := time.Now()
		if th.request(); (<-wakes).After(asked) {
			t.Error("a lone change waited")
		}

		for range 1000 {
			time.Sleep(10 * time.Millisecond)
			th.request()
		}
		asked = time.Now()
		time.Sleep(maxRest)
		synctest.Wait()
		count, last := len(wakes), time.Time{}
		for range count {
			last = <-wakes
		}
		if count > 50 || last.Before(asked) {
			t.Errorf("1,000 changes in 10 s made %d runs, the last %s after the last change", count, last.Sub(asked))
		}
	})
}
