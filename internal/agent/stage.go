package agent

import (
	"context"
	"fmt"

	"twill/backend"
)

// A stage keeps one more part of the node in step with the plan.
type stage interface {
	// Run watches until ctx ends, and calls wake when Sync has work. It writes
	// nothing to the kernel. An error ends the agent, so it outlasts outages.
	Run(ctx context.Context, wake func()) error
	// Sync is called on every pass, on the loop's goroutine, once the node has
	// a lease. It must not block, and must cost next to nothing when nothing
	// changed. While it fails, the node is not ready and the error is reported;
	// the next pass is less than a second away.
	Sync(pass *backend.Pass) error
}

// A namedStage is a stage, with the subject under which its errors are reported.
type namedStage struct {
	name string
	stage
}

const policySubject = "policy"

// newStages returns the stages in the order in which they run. subnet.env
// comes after the filters, so that no pod starts before they are in place.
func (a *Agent) newStages() ([]namedStage, error) {
	stages := []namedStage{{"sysctls", a.sysctlStage()}}
	for _, s := range []struct {
		name string
		make func() (stage, error)
	}{
		{"firewall", a.firewallStage},
		{policySubject, a.policyStage},
		{"host ports", a.hostPortStage},
		{"pod bridge", a.podBridgeStage},
		{"fast path", a.fastPathStage},
	} {
		made, err := s.make()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", s.name, err)
		}
		stages = append(stages, namedStage{s.name, made})
	}
	return append(stages, namedStage{"subnet.env", a.subnetEnvStage()}, namedStage{"saved lease", everyPass(a.saveLease)}), nil
}

// everyPass is a stage that has nothing to watch.
type everyPass func(*backend.Pass) error

func (everyPass) Run(context.Context, func()) error { return nil }

func (sync everyPass) Sync(pass *backend.Pass) error { return sync(pass) }

// polled makes a stage of something that sends no events. It is looked at when
// the plan changes, and on each heartbeat.
func polled(sync func(*backend.Pass) error) stage {
	var err error
	return everyPass(func(pass *backend.Pass) error {
		if pass.Replanned || pass.Tick {
			err = sync(pass)
		}
		return err
	})
}
