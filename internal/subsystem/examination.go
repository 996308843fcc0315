package subsystem

import (
	"twill/internal/linux/kernel"
	"twill/internal/status"
)

// An Examination is what `twill doctor` knows of the node before any check.
type Examination struct {
	Paths
	status.Status
	// NoAgent, if not nil, says why the agent gave no Status. It was then pieced
	// together from subnet.env and the kernel.
	NoAgent error
	Host    *kernel.Host
}
