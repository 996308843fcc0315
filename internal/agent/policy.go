package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"

	"twill/backend"
	"twill/internal/firewall"
	"twill/internal/kubeapi"
	"twill/internal/linux/kernel"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/enforcer"
	"twill/subnet"
)

// policyStage enforces NetworkPolicies or, with --network-policy=off, removes
// what an earlier run installed.
func (a *Agent) policyStage() (stage, error) {
	conn, err := sharedNftables()
	if err != nil {
		return nil, err
	}
	enforcer.StatusEndpoint.Handle(a.control, func(ctx context.Context, _ struct{}) (status enforcer.Status, err error) {
		gone := a.inspect(ctx, func() { status, err = a.policyStatus() })
		return status, cmp.Or(gone, err)
	})
	enforcer.ExplainEndpoint.Handle(a.control, a.explainPolicy)

	if a.options.Policy == firewall.Off {
		removed := false
		return polled(func(*backend.Pass) (err error) {
			if !removed {
				err = enforcer.Remove(conn, a.options.StateDir)
				removed = err == nil
			}
			return err
		}), nil
	}
	if a.options.Kubernetes == nil {
		return nil, fmt.Errorf("--network-policy=%s needs Kubernetes; add --kube-subnet-mgr, or turn it off", a.options.Policy)
	}
	client, err := kubeapi.New(a.options.Kubernetes)
	if err != nil {
		return nil, err
	}
	return &policyEnforcement{
		Enforcer: enforcer.New(enforcer.Options{
			Client: client, Nftables: conn, Journal: a.journal, StateDir: a.options.StateDir, Audit: a.options.Policy == firewall.Audit,
		}),
		sysctls: &sysctls{dir: a.options.SysctlDir, journal: a.journal, seenOn: map[string]bool{}},
	}, nil
}

// policyEnforcement is the enforcer, with the switches that it depends on.
type policyEnforcement struct {
	*enforcer.Enforcer
	sysctls   *sysctls
	bridgeErr error
}

func (p *policyEnforcement) Sync(pass *backend.Pass) error {
	wasFiltering := p.Filtering()
	err := p.Enforcer.Sync(pass)
	switch {
	case !p.Filtering():
		p.bridgeErr = nil
	case pass.Tick || !wasFiltering:
		// Pods have link-local IPv6 addresses even where the cluster has no IPv6.
		p.bridgeErr = p.sysctls.turnOn(kernel.BridgeFiltering[subnet.IPv6])
		if errors.Is(p.bridgeErr, fs.ErrNotExist) {
			p.bridgeErr = kernel.ErrNoBridgeFiltering
		}
	}
	return cmp.Or(p.bridgeErr, err)
}

// policyEnforcer returns nil with --network-policy=off.
func (a *Agent) policyEnforcer() *enforcer.Enforcer {
	for _, s := range a.stages {
		if p, ok := s.stage.(*policyEnforcement); ok {
			return p.Enforcer
		}
	}
	return nil
}

// policyStatus belongs to the loop's goroutine.
func (a *Agent) policyStatus() (status enforcer.Status, err error) {
	if e := a.policyEnforcer(); e != nil {
		status, err = e.Status()
	}
	status.Mode = string(a.options.Policy)
	return status, err
}

func (a *Agent) explainPolicy(ctx context.Context, question policy.Question) (enforcer.Explanation, error) {
	explanation := enforcer.Explanation{Mode: string(a.options.Policy)}
	var err error
	gone := a.inspect(ctx, func() {
		if e := a.policyEnforcer(); e != nil {
			explanation.Verdict, err = e.Explain(question, a.pass.Host)
		} else {
			explanation.Verdict, err = policy.Unrestricted(question, "this agent runs with --network-policy=off")
		}
	})
	return explanation, cmp.Or(gone, err)
}
