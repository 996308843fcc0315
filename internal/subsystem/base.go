package subsystem

import (
	"context"

	"github.com/spf13/pflag"

	"twill/internal/model"
	"twill/internal/status"
)

// Base has the methods that a Subsystem may have no use for.
type Base struct{}

// Flags declares none.
func (Base) Flags(*pflag.FlagSet) {}

// Watch has nothing to observe.
func (Base) Watch(context.Context, func()) error { return nil }

// Status has nothing to say.
func (Base) Status() (status.Report, error) { return status.Report{}, nil }

// Check has nothing to check.
func (Base) Check(context.Context, *Examination) []status.Check { return nil }

// Remove has nothing to remove.
func (Base) Remove(context.Context, *Removal) error { return nil }

// A Poll paces the look at something that sends no events.
type Poll struct{ err error }

// Do calls look when the plan changes, on each heartbeat, and while it fails.
// Otherwise it returns nil.
func (p *Poll) Do(pass *model.Pass, look func(*model.Pass) error) error {
	if pass.Replanned || pass.Tick || p.err != nil {
		p.err = look(pass)
	}
	return p.err
}
