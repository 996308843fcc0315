package enforcer

import (
	"slices"

	"twill/internal/subsystem/policy"
)

// install writes the rules for the node's attachments, and repairs them.
func (e *enforcer) install(cluster *policy.Cluster) error {
	drained, err := e.drain.poll()
	e.Journal.Report(drainSubject, err)
	if e.recompile || drained {
		for i := range e.attachments {
			e.attachments[i].Draining = slices.ContainsFunc(e.attachments[i].Addresses, e.drain.has)
		}
		e.plan, e.recompile = policy.Compile(cluster, e.node.subnets, e.attachments), false
		cluster.SetLocal(e.plan)
		// Once the addresses are isolated, no new entry can follow those that go.
		defer e.drain.start()
	}
	e.tables.Describe(cluster, e.plan)
	return e.tables.Commit()
}
