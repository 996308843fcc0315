package enforcer

import (
	"slices"

	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/guard"
)

// installGuarded is install, with the guard that outlasts a flush of the rules.
func (e *enforcer) installGuarded(cluster *policy.Cluster) error {
	if e.audit {
		// An audit's rules set no marks, so the guard of an earlier run goes first.
		if err := e.guard.Stop(); err != nil {
			return err
		}
		return e.install(cluster)
	}
	if err := e.install(cluster); err != nil || e.plan == e.guardedPlan {
		return err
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
