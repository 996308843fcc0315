package enforcer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/spf13/pflag"

	"twill/internal/journal"
	"twill/internal/kubeapi"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// Section is policy's part of the status.
const Section = status.Section[Status]("policy")

// Subsystem is the enforcer, with the switches that it depends on.
type Subsystem struct {
	subsystem.Base
	mode model.Mode
	// enforcer is nil with --network-policy=off.
	enforcer  *Enforcer
	switches  *sysctl.Switches
	bridgeErr error
}

// Name implements subsystem.Subsystem.
func (*Subsystem) Name() string { return "policy" }

// Flags implements subsystem.Subsystem.
func (s *Subsystem) Flags(flags *pflag.FlagSet) {
	s.mode = model.Off
	flags.Var(&s.mode, "network-policy", "apply NetworkPolicies: enforce, audit or off")
}

// Start implements subsystem.Subsystem.
func (s *Subsystem) Start(env subsystem.Env) (bool, error) {
	StatusEndpoint.Handle(env.Control, func(ctx context.Context, _ struct{}) (details Status, err error) {
		gone := env.Inspect(ctx, func(*model.Pass) { details, err = s.details() })
		return details, cmp.Or(gone, err)
	})
	ExplainEndpoint.Handle(env.Control, func(ctx context.Context, question policy.Query) (explanation Explanation, err error) {
		explanation.Mode = string(s.mode)
		gone := env.Inspect(ctx, func(last *model.Pass) {
			if s.enforcer != nil {
				explanation.Verdict, err = s.enforcer.Explain(question, last.Host)
			} else {
				explanation.Verdict, err = policy.Unrestricted(question, "this agent runs with --network-policy=off")
			}
		})
		return explanation, cmp.Or(gone, err)
	})
	if s.mode == model.Off {
		return false, nil
	}
	if env.Kubernetes == nil {
		return false, fmt.Errorf("--network-policy=%s needs Kubernetes; add --kube-subnet-mgr, or turn it off", s.mode)
	}
	client, err := kubeapi.New(env.Kubernetes)
	if err != nil {
		return false, err
	}
	s.enforcer = New(Options{Client: client, Nftables: env.Nftables, Journal: env.Journal, StateDir: env.StateDir, Audit: s.mode == model.Audit})
	s.switches = sysctl.NewSwitches(env.SysctlDir, env.Journal)
	return true, nil
}

// Watch implements subsystem.Subsystem.
func (s *Subsystem) Watch(ctx context.Context, wake func()) error { return s.enforcer.Run(ctx, wake) }

// Sync implements subsystem.Subsystem.
func (s *Subsystem) Sync(pass *model.Pass) error {
	wasFiltering := s.enforcer.Filtering()
	err := s.enforcer.Sync(pass)
	switch {
	case !s.enforcer.Filtering():
		s.bridgeErr = nil
	case pass.Tick || !wasFiltering:
		// Pods have link-local IPv6 addresses even where the cluster has no IPv6.
		s.bridgeErr = s.switches.TurnOn(sysctl.BridgeFiltering[subnet.IPv6])
	}
	if err = cmp.Or(s.bridgeErr, err); errors.Is(err, journal.ErrWaiting) {
		return err
	}
	return subsystem.HoldPods(err)
}

func (s *Subsystem) details() (details Status, err error) {
	if s.enforcer != nil {
		details, err = s.enforcer.Status()
	}
	details.Mode = string(s.mode)
	return details, err
}

// Status implements subsystem.Subsystem.
func (s *Subsystem) Status() (status.Report, error) {
	p, err := s.details()
	if err != nil {
		return status.Report{}, err
	}
	report, err := Section.Report(p)
	text := "policy\t" + p.Mode
	if p.State != "" {
		text += fmt.Sprintf(", %s, %d policies, %d packets denied", p.State, p.Policies, p.Drops.Ingress+p.Drops.Egress+p.Drops.Forged)
	}
	report.Rows, report.Info = []status.Row{{Text: text}}, map[string]string{"policy": p.Mode}
	report.Metrics = []status.Metric{status.Gauge("policies", "NetworkPolicies in the cluster.", p.Policies)}
	for reason, packets := range map[string]uint64{"ingress": p.Drops.Ingress, "egress": p.Drops.Egress, "forged": p.Drops.Forged} {
		report.Metrics = append(report.Metrics, status.Counter("policy_drops", "Packets denied by policy, or in audit mode only counted.", packets, "reason", reason))
	}
	return report, err
}

// Remove implements subsystem.Subsystem.
func (*Subsystem) Remove(_ context.Context, removal *subsystem.Removal) error {
	removal.Last(func() (err error) {
		if !removal.DryRun {
			err = unguard(removal.Nftables)
		}
		removal.Tables(ruleset.InetTable, ruleset.BridgeTable)
		removal.Files(filepath.Join(removal.StateDir, MemoryFile))
		return err
	})
	return nil
}
