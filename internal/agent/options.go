package agent

import (
	"errors"
	"log/slog"

	"k8s.io/client-go/rest"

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

	TunnelFilter, Policy Mode
	FastPath             FastPathOptions
}

// Mode says how a filter treats what it would drop. It is a command-line flag.
type Mode string

// The modes.
const (
	Enforce Mode = "enforce"
	Audit   Mode = "audit"
	Off     Mode = "off"
)

// Set reads the flag's value.
func (m *Mode) Set(text string) error {
	if mode := Mode(text); mode == Enforce || mode == Audit || mode == Off {
		*m = mode
		return nil
	}
	return errors.New("use enforce, audit or off")
}

func (m *Mode) String() string { return string(*m) }

// Type names the flag's value in help.
func (m *Mode) Type() string { return "mode" }
