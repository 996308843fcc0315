// Package takeover removes the rules that Flannel left, once twill's do their work.
package takeover

import (
	"context"
	"errors"
	"fmt"

	"twill/internal/flannel"
	"twill/internal/job"
	"twill/internal/linux/xtables"
	"twill/internal/model"
	"twill/internal/subsystem"
)

// Masquerading is the subsystem that replaces Flannel's masquerading.
type Masquerading interface {
	// InForce says which families it masquerades, once its rules are in place.
	InForce() (families [2]bool, done bool)
}

// Forwarding is the subsystem that replaces Flannel's rules in FORWARD.
type Forwarding interface {
	// InForce says whether it opens FORWARD, once its rules are in place.
	InForce() (opens, done bool)
}

type takeover struct {
	subsystem.Base
	masquerading Masquerading
	forwarding   Forwarding

	env subsystem.Env
	job *job.Job
}

// New returns the subsystem. It belongs after the two that it waits for.
func New(masquerading Masquerading, forwarding Forwarding) subsystem.Subsystem {
	return &takeover{masquerading: masquerading, forwarding: forwarding}
}

func (*takeover) Name() string { return "takeover" }

func (t *takeover) Start(env subsystem.Env) (bool, error) {
	t.env = env
	return true, nil
}

// Sync never makes the node unready, since rules that stay stop no traffic.
func (t *takeover) Sync(pass *model.Pass) error {
	if t.job != nil {
		t.env.Journal.Report("Flannel's firewall rules", t.job.Err())
		return nil
	}
	families, masquerading := t.masquerading.InForce()
	opens, forwarding := t.forwarding.InForce()
	if !masquerading || !forwarding {
		return nil
	}
	conn, networks := t.env.Nftables, pass.Node.Networks
	t.job = t.env.Jobs.New()
	t.job.Backoff = xtables.RetryPace
	t.job.Submit(func(context.Context) error {
		err := errors.Join(flannel.RemoveTables(conn, networks), flannel.RemoveRules(conn, networks, flannel.Replaced{Masquerade: families, Forward: opens}))
		if err != nil {
			return fmt.Errorf("cannot remove them: %w", err)
		}
		return nil
	})
	return nil
}
