package fastpath

import (
	"twill/internal/instance"
	"twill/internal/subsystem"
)

// BelongsTo implements subsystem.Singleton: the hooks are the first agent's.
func (*FastPath) BelongsTo(subsystem.Agent) bool { return instance.Number() == 1 }
