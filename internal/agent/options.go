package agent

import (
	"log/slog"

	"k8s.io/client-go/rest"

	"twill/internal/firewall"
	"twill/internal/underlay"
	"twill/subnet"
)

// DefaultStateDir is where the agent keeps what must outlive a reboot.
const DefaultStateDir = "/var/lib/twill"

// Options is all that the agent takes from its command line.
type Options struct {
	Log     *slog.Logger
	Version string
	Store   subnet.Store
	// Kubernetes is nil unless the store is Kubernetes.
	Kubernetes *rest.Config

	Underlay underlay.Flags

	SubnetFile, StateDir, SysctlDir string
	// HealthAddress is empty for no health server.
	HealthAddress string

	Masquerade, RandomPorts, OpenForward bool
	// Blackhole drops traffic to the node's own subnet where no pod's route takes it.
	Blackhole          bool
	AllowBackendChange bool

	TunnelFilter, Policy firewall.Mode
	FastPath             FastPathOptions
}
