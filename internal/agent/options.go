package agent

import (
	"log/slog"

	"k8s.io/client-go/rest"

	"twill/internal/kubewatch"
	"twill/internal/subsystem"
	"twill/internal/underlay"
	"twill/subnet"
)

// Options is all that the agent takes from its command line.
type Options struct {
	subsystem.Paths
	Log     *slog.Logger
	Version string
	Store   subnet.Store
	// Kubernetes and Watches are nil unless the store is Kubernetes.
	Kubernetes *rest.Config
	Watches    *kubewatch.Hub
	// Subsystems are synced in this order.
	Subsystems []subsystem.Subsystem

	Underlay underlay.Flags
	// HealthAddress is empty for no health server.
	HealthAddress string
	// Blackhole drops traffic to the node's own subnet where no pod's route takes it.
	Blackhole          bool
	AllowBackendChange bool
}
