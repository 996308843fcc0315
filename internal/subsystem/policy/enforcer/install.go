package enforcer

import (
	"slices"

	"twill/internal/subsystem/policy"
)

// install takes a step towards the rules for the node's attachments, and repairs
// them. Between the steps of a large change the job takes in what else has changed.
func (e *enforcer) install(cluster *policy.Cluster) error {
	drained, err := e.drain.poll()
	e.Journal.Report(drainSubject, err)
	if e.recompile || drained {
		for i := range e.attachments {
			e.attachments[i].Draining = slices.ContainsFunc(e.attachments[i].Addresses, e.drain.has)
		}
		e.compile(cluster)
		// Once the addresses are isolated, no new entry can follow those that go.
		defer e.drain.start()
	}
	for !e.tables.Describe(cluster, e.plan) {
		e.compile(cluster)
	}
	if err := e.domains.Follow(cluster, e.plan); err != nil {
		return err
	}
	if err := e.tables.Commit(); err != nil {
		return err
	}
	if e.tables.Pending() {
		e.wake()
	}
	return nil
}

func (e *enforcer) compile(cluster *policy.Cluster) {
	cluster.SetPodNetworks(e.node.podNetworks)
	e.plan, e.recompile = policy.Compile(cluster, e.node.subnets, e.attachments), false
	e.plan.Secondary, e.plan.NodeOpen = e.node.secondary(e.endpoints.List), e.nodeOpen
	e.plan.Logged = e.recorder.Start()
	cluster.SetLocal(e.plan)
	e.reportFaults(e.plan.Faults())
}

// reportFaults makes a problem of each faulty policy. The node stays ready, since
// any tenant can write one.
func (e *enforcer) reportFaults(faults map[string]error) {
	for subject := range e.faults {
		e.Journal.Report(subject, faults[subject])
	}
	for subject, err := range faults {
		e.Journal.Report(subject, err)
	}
	e.faults = faults
}
