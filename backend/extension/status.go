package extension

import (
	"context"
	"fmt"
	"strings"

	"twill/internal/status"
	"twill/internal/subsystem"
)

// progress counts the peers, and those with a command that runs or will be tried again.
type progress struct {
	Peers   int `json:"peers"`
	Pending int `json:"pending"`
}

const section = status.Section[*progress]("extension")

func (e *extension) Status() (status.Report, error) {
	p := &progress{Peers: len(e.accepted), Pending: len(e.active)}
	report, err := section.Report(p)
	report.Rows = []status.Row{{Text: fmt.Sprintf("commands\tpending for %d of %d peers", p.Pending, p.Peers)}}
	return report, err
}

func (*extension) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	if section.Of(node.Status) == nil {
		return nil
	}
	var faults []string
	for _, problem := range node.Problems {
		if strings.HasPrefix(problem.Subject, peerSubject) {
			faults = append(faults, problem.Message)
		}
	}
	return []status.Check{status.Checked("extension", "no peer's command has failed", faults...)}
}
