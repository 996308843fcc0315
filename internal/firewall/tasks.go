package firewall

import (
	"context"
	"time"

	"twill/internal/backoff"
)

// tasks runs what may take seconds beside the loop: an iptables process waits
// for a lock that kube-proxy holds, and a connection table can be large.
type tasks struct{ finished chan struct{} }

func newTasks() *tasks { return &tasks{finished: make(chan struct{}, 1)} }

// announce calls wake after each task, until ctx ends.
func (t *tasks) announce(ctx context.Context, wake func()) {
	for {
		select {
		case <-t.finished:
			wake()
		case <-ctx.Done():
			return
		}
	}
}

// A task is a piece of work that runs once at a time, and again after a
// failure. Its methods belong to the loop's goroutine.
type task struct {
	// due says that the work must run, or run again.
	due bool
	// err is the outcome of the last run that ended.
	err error

	running chan error
	pause   backoff.Backoff
	retryAt time.Time
}

// slowRetry stretches the usual pauses, since each try starts processes.
const slowRetry = 10

// ready reports whether it is time to start.
func (t *task) ready() bool {
	t.wait(0)
	return t.due && t.running == nil && (t.err == nil || time.Now().After(t.retryAt))
}

func (t *task) start(all *tasks, work func() error) {
	running := make(chan error, 1)
	t.due, t.running = false, running
	go func() {
		running <- work()
		select {
		case all.finished <- struct{}{}:
		default:
		}
	}()
}

// wait takes the outcome of a run that ends within patience.
func (t *task) wait(patience time.Duration) {
	if t.running == nil || patience <= 0 && len(t.running) == 0 {
		return
	}
	var timeout <-chan time.Time
	if patience > 0 {
		timeout = time.After(patience)
	}
	select {
	case t.err = <-t.running:
		if t.running = nil; t.err == nil {
			t.pause.Reset()
		} else {
			t.due, t.retryAt = true, time.Now().Add(slowRetry*t.pause.Next())
		}
	case <-timeout:
	}
}
