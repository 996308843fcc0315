package agent

import (
	"context"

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
	// the next pass is at most half a second away.
	Sync(pass *backend.Pass) error
}

// A namedStage is a stage, with the subject under which its errors are reported.
type namedStage struct {
	name string
	stage
}
