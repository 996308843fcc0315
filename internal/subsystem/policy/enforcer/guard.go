package enforcer

import (
	"slices"
	"time"

	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/guard"
	"twill/internal/subsystem/policy/ruleset"
)

// installGuarded is install, with the guard that outlasts a flush of the rules.
func (e *enforcer) installGuarded(cluster *policy.Cluster) error {
	if e.audit {
		// An audit's rules stamp nothing, so the guard of an earlier run goes first.
		if err := e.guard.Stop(); err != nil {
			return err
		}
		return e.install(cluster)
	}
	if err := e.install(cluster); err != nil {
		return err
	}
	if e.followVersion(); e.plan == e.guardedPlan {
		return nil
	}
	roles := e.guardRoles()
	if len(roles) > 0 {
		e.guard.Set(e.node.subnets, roles)
	} else if err := e.guard.Stop(); err != nil {
		return err
	}
	e.guardedPlan = e.plan
	return nil
}

// versionOverlap is how long the guard still takes the last version's stamp, for
// packets that wait on the way, such as a DNS answer in the agent's queue.
const versionOverlap = 250 * time.Millisecond

// followVersion has the guard refuse all rules older than those that were just committed.
func (e *enforcer) followVersion() {
	version, outdated := e.tables.Version()
	if version != e.guardedVersion {
		e.guardedVersion = version
		time.AfterFunc(versionOverlap, func() { e.Journal.Report(versionSubject, e.guard.Require(version)) })
	}
	if outdated && version != e.outdatedVersion {
		e.outdatedVersion = version
		time.AfterFunc(ruleset.VersionInterval, e.wake)
	}
}

// guardRoles returns none unless some pod is isolated. A new pod, which is so only
// for a moment, is no reason to turn the guard on.
func (e *enforcer) guardRoles() map[int]guard.Role {
	roles, needed := map[int]guard.Role{}, false
	for _, endpoint := range e.plan.Endpoints {
		if !endpoint.Open(policy.Ingress) || !endpoint.Open(policy.Egress) {
			roles[endpoint.Port] = guard.IsolatedPort
			needed = needed || endpoint.Identified != nil || e.state == Closed
		}
	}
	if !needed {
		return nil
	}
	var bridges []int
	for _, port := range e.endpoints.List {
		if roles[port.Port] != 0 && port.BridgeIndex != 0 {
			bridges = append(bridges, port.BridgeIndex)
		}
	}
	for _, port := range e.endpoints.List {
		if slices.Contains(bridges, port.BridgeIndex) {
			roles[port.BridgeIndex] = guard.Bridge
			roles[port.Port] = max(roles[port.Port], guard.OpenPort)
		}
	}
	return roles
}
