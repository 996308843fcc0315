package enforcer

import "twill/internal/subsystem"

// BelongsTo implements subsystem.Singleton. An agent that is alone also removes what an earlier one enforced.
func (*Subsystem) BelongsTo(agent subsystem.Agent) bool { return agent.Kubernetes || agent.Alone }
