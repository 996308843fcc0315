package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/internal/subsystem"
)

// startSubsystem readies a subsystem for its first pass, and returns what stands
// for it in the loop.
func startSubsystem(s subsystem.Subsystem, env subsystem.Env) (subsystem.Subsystem, error) {
	on, err := s.Start(env)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", s.Name(), err)
	}
	if !on {
		return &turnedOff{Subsystem: s, env: env}, nil
	}
	return s, nil
}

// turnedOff removes, once, what a subsystem made in an earlier run.
type turnedOff struct {
	subsystem.Subsystem
	env     subsystem.Env
	removal *job.Job
}

func (*turnedOff) Watch(context.Context, func()) error { return nil }

func (t *turnedOff) Sync(*model.Pass) error {
	if t.removal == nil {
		t.removal = t.env.Jobs.New()
		t.removal.Submit(func(ctx context.Context) error {
			removal := &subsystem.Removal{Paths: t.env.Paths, Nftables: t.env.Nftables}
			return errors.Join(t.Remove(ctx, removal), removal.Finish())
		})
	}
	if t.removal.Busy() {
		return cmp.Or(t.removal.Err(), fmt.Errorf("%w for it to be removed", journal.ErrWaiting))
	}
	return nil
}

// syncSubsystems gives each its turn, and returns the first failure.
func (a *Agent) syncSubsystems() (failure error) {
	a.pass.HeldBy = ""
	for _, s := range a.subsystems {
		err := s.Sync(&a.pass)
		if a.pass.HeldBy == "" && subsystem.HoldsPods(err) {
			a.pass.HeldBy = s.Name()
		}
		failure = cmp.Or(failure, a.report(s.Name(), err))
	}
	return failure
}
