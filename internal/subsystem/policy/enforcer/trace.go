package enforcer

import (
	"context"
	"fmt"

	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/internal/subsystem/policy"
)

// Trace implements subsystem.Tracer.
func (*Subsystem) Trace(ctx context.Context, node *subsystem.Examination, packet subsystem.Packet) status.Check {
	const check = "policy"
	if node.NoAgent != nil {
		return status.Checked(check, "not checked: no agent answers")
	}
	answer, err := ExplainEndpoint.Call(ctx, policy.Query{Source: packet.Source.String(), Destination: packet.Dest.String(), Port: packet.Port})
	reasons := fmt.Sprintf("egress: %s; ingress: %s", answer.Egress.Reason, answer.Ingress.Reason)
	switch {
	case err != nil:
		return status.Failed(check, "%v", err)
	case answer.Allowed:
		return status.Checked(check, "allowed ("+reasons+")")
	case answer.Mode == string(model.Audit):
		return status.Checked(check, "denied, but this node only audits ("+reasons+")")
	}
	return status.Failed(check, "denied (%s); add a rule that allows port %s", reasons, packet.Port)
}
