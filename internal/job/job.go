// Package job runs work that may block beside the agent's loop. A job has one
// run at a time, is tried again after a failure, and ends with the agent.
package job

import (
	"context"
	"sync"
	"time"

	"twill/internal/backoff"
)

// steadyAfter is how long a run must last for its failure to count as the first.
const steadyAfter = time.Minute

// Work returns when it is done, or soon after ctx ends. A service, such as a
// proxy, is work that is never done.
type Work func(ctx context.Context) error

// A Runner makes jobs that share a lifetime.
type Runner struct {
	ctx     context.Context
	wake    func()
	running *sync.WaitGroup
}

// NewRunner returns a runner whose jobs end with ctx. It calls wake after each run.
func NewRunner(ctx context.Context, wake func()) *Runner {
	return &Runner{ctx: ctx, wake: wake, running: new(sync.WaitGroup)}
}

// Child returns a runner whose jobs can be ended before the others.
func (r *Runner) Child() (*Runner, context.CancelFunc) {
	ctx, cancel := context.WithCancel(r.ctx)
	return &Runner{ctx: ctx, wake: r.wake, running: r.running}, cancel
}

// Wake asks for a pass, for work that has news before it returns.
func (r *Runner) Wake() { r.wake() }

// Wait returns when no job is running, a child's included.
func (r *Runner) Wait() { r.running.Wait() }

// New returns a job with nothing to do. An idle job has no goroutine.
func (r *Runner) New() *Job { return &Job{runner: r} }

// A Job runs the latest work that it was given. It is safe for concurrent use,
// and none of its methods blocks. Runs never overlap, so they may share state.
type Job struct {
	// Backoff paces the tries. Set it before the first Submit, or leave it.
	Backoff backoff.Backoff

	runner *Runner

	mu   sync.Mutex
	next Work
	// interrupt ends the current run or pause. It is nil while the job is idle.
	interrupt context.CancelFunc
	err       error
}

// Submit runs work after the current run or pause, in place of any that waits.
// Work that fails runs again after a pause, until it succeeds or is replaced.
func (j *Job) Submit(work Work) { j.replace(work, false) }

// Restart is Submit, but ends the current run or pause first.
func (j *Job) Restart(work Work) { j.replace(work, true) }

// Cancel ends the current run, and forgets what waits and what failed.
func (j *Job) Cancel() { j.Restart(func(context.Context) error { return nil }) }

// Busy reports whether the latest work has yet to succeed.
func (j *Job) Busy() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.interrupt != nil
}

// Err returns the outcome of the last run that ended by itself.
func (j *Job) Err() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.err
}

// Recovered clears Err. A service calls it once it is up again.
func (j *Job) Recovered() {
	j.mu.Lock()
	j.err = nil
	j.mu.Unlock()
	j.runner.wake()
}

func (j *Job) replace(work Work, interrupt bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.next = work
	if j.interrupt == nil {
		if ctx, work := j.advance(); work != nil {
			j.runner.running.Go(func() { j.run(ctx, work) })
		}
	} else if interrupt {
		j.interrupt()
	}
}

// advance takes the work that waits, or makes the job idle. The caller holds mu.
func (j *Job) advance() (ctx context.Context, work Work) {
	if j.interrupt != nil {
		j.interrupt()
	}
	work, j.next, j.interrupt = j.next, nil, nil
	if work == nil || j.runner.ctx.Err() != nil {
		return nil, nil
	}
	ctx, j.interrupt = context.WithCancel(j.runner.ctx)
	return ctx, work
}

func (j *Job) run(ctx context.Context, work Work) {
	for work != nil {
		start := time.Now()
		err := work(ctx)
		if err == nil || time.Since(start) > steadyAfter {
			j.Backoff.Reset()
		}
		j.mu.Lock()
		if err == nil || ctx.Err() == nil {
			j.err = err
		}
		if err != nil && ctx.Err() == nil {
			if j.next == nil {
				j.next = work
			}
			j.mu.Unlock()
			j.runner.wake()
			backoff.Sleep(ctx, j.Backoff.Next())
			j.mu.Lock()
		}
		ctx, work = j.advance()
		j.mu.Unlock()
		j.runner.wake()
	}
}
