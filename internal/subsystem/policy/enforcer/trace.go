package enforcer

import (
	"context"
	"fmt"
	"strings"

	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
)

// Trace implements subsystem.Tracer.
func (*Subsystem) Trace(ctx context.Context, node *subsystem.Examination, packet subsystem.Packet) status.Check {
	const check = "policy"
	if node.NoAgent != nil {
		return status.Undecided(check, "no agent answers")
	}
	answer, err := ExplainEndpoint.Call(ctx, policy.Query{Source: packet.Source.String(), Destination: packet.Dest.String(), Port: packet.Port.String()})
	if err != nil {
		return status.Undecided(check, "%v", err)
	}
	// Each node enforces its own pods' ends, in its own mode.
	allowed, reasons, advice := true, []string{}, fmt.Sprint("add a rule that allows port ", packet.Port)
	note := func(direction policy.Direction, decision policy.Decision) {
		allowed, reasons = allowed && decision.Allowed, append(reasons, fmt.Sprint(direction, ": ", decision.Reason))
		if !decision.Allowed && decision.Tier == policy.AdminTier.String() {
			advice = "no NetworkPolicy can allow it; change the ClusterNetworkPolicy"
		}
	}
	if node.IsLocal(packet.Source) || !packet.BothNodes {
		note(policy.Egress, answer.Egress)
	}
	if node.IsLocal(packet.Dest) || !packet.BothNodes {
		note(policy.Ingress, answer.Ingress)
	}
	why := strings.Join(reasons, "; ")
	switch {
	case len(reasons) == 0:
		return status.Check{}
	case allowed:
		return status.Checked(check, "allowed ("+why+")")
	case answer.Mode == string(model.Audit):
		return status.Checked(check, "denied, but this node only audits ("+why+")")
	}
	return status.Failed(check, "denied (%s); %s", why, advice)
}
