package agent

import (
	"context"

	"twill/internal/subsystem/fastpath"
)

// FastPathOptions configures the fast path.
type FastPathOptions = fastpath.Options

func (a *Agent) fastPathStage() (stage, error) {
	path := fastpath.New(a.options.FastPath, a.options.Log, a.journal)
	fastpath.ReportEndpoint.Handle(a.control, func(context.Context, struct{}) (fastpath.Report, error) { return path.Report() })
	return path, nil
}
