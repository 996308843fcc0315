package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"

	"twill/backend"
	"twill/internal/atomicfile"
	"twill/subnet"
)

const (
	// LeaseFile is in the state folder.
	LeaseFile    = "lease.json"
	leaseVersion = 1
)

// memory is the node's last lease, kept on disk so that pods can start after a
// reboot while the store is out of reach.
type memory struct {
	path, pod string
	saved     savedLease
	config    *subnet.Config
}

// savedLease is the format of lease.json.
type savedLease struct {
	Version int
	// Pod is the UID of the agent's pod, if it runs in one.
	Pod   string `json:",omitempty"`
	Lease subnet.Lease
	// Unleased says that the store has since taken the lease away.
	Unleased     bool `json:",omitempty"`
	Networks     subnet.Networks
	ConfigSource string
	Config       string
	// Annotations are the node's own settings, such as its rack's routers.
	Annotations map[string]string `json:",omitempty"`
}

// recall reads the last lease. The store has the truth, so one that cannot be
// read costs only a warning.
func recall(dir string, log *slog.Logger) memory {
	m := memory{path: filepath.Join(dir, LeaseFile), pod: os.Getenv("POD_UID")}
	err := m.load()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Warn("ignoring the saved lease", "file", m.path, "error", err)
	}
	return m
}

func (m *memory) load() error {
	text, err := os.ReadFile(m.path)
	if err != nil {
		return err
	}
	var saved savedLease
	if err := json.Unmarshal(text, &saved); err != nil {
		return err
	}
	if saved.Version != leaseVersion {
		return fmt.Errorf("its format is version %d, and this release reads version %d", saved.Version, leaseVersion)
	}
	config, err := subnet.ParseConfig(saved.ConfigSource, []byte(saved.Config))
	if err != nil {
		return err
	}
	config.Networks = saved.Networks
	m.saved, m.config = saved, config
	return nil
}

// SavedLease returns the last lease of the agent that kept its state in dir, if any.
func SavedLease(dir string) subnet.Lease { return recall(dir, slog.Default()).saved.Lease }

// lease returns the last lease, unless it was another node's: disks get cloned.
// An empty name is that of a node that doesn't know its name yet.
func (m *memory) lease(name string) subnet.Lease {
	if name != "" && name != m.saved.Lease.Name {
		return subnet.Lease{}
	}
	return m.saved.Lease
}

// standIn returns the configuration and the lease to use until the store
// answers. The configuration is nil if the last lease cannot serve.
func (m *memory) standIn(config *subnet.Config, name string) (*subnet.Config, subnet.Lease) {
	if config == nil {
		config = m.config
	}
	lease := m.lease(name)
	// A new pod comes from a running API server, perhaps after the node was reset
	// and given another subnet. The same pod has been through a restart or a reboot.
	if !lease.HasSubnets() || m.saved.Unleased || m.saved.Pod != m.pod || lease.Backend != config.BackendType {
		return nil, lease
	}
	for family, held := range lease.Subnets() {
		if held.IsValid() != config.Networks.Has(subnet.Family(family)) || held.IsValid() && !config.Networks.Covers(held) {
			return nil, lease
		}
	}
	return config, lease
}

// saveLease keeps on disk only what the store has confirmed. After a change of
// address, the one that it still holds is the way to find the lease again.
func (a *Agent) saveLease(pass *backend.Pass) error {
	switch {
	case pass.Unleased:
		return a.memory.void()
	case a.view.Published && !a.planner.claim.MovedFrom(a.claimed):
		return a.memory.remember(pass, a.planner.lease)
	}
	return nil
}

// void keeps the last lease from standing in. It is still the one to ask for.
func (m *memory) void() error {
	if m.config == nil {
		return nil
	}
	saved := m.saved
	saved.Unleased = true
	return m.save(saved, m.config)
}

// remember saves the lease of the plan in force.
func (m *memory) remember(pass *backend.Pass, lease subnet.Lease) error {
	return m.save(savedLease{
		Version: leaseVersion, Pod: m.pod, Networks: pass.Config.Networks, ConfigSource: pass.Config.Source, Config: pass.Config.Text,
		Lease: lease, Annotations: pass.Node.Annotations,
	}, pass.Config)
}

func (m *memory) save(saved savedLease, config *subnet.Config) error {
	if reflect.DeepEqual(saved, m.saved) {
		return nil
	}
	text, err := json.MarshalIndent(saved, "", "  ")
	if err != nil {
		return err
	}
	if err := atomicfile.Write(m.path, text, 0o600); err != nil {
		return fmt.Errorf("%w; make it writable, or point --state-dir at a folder that is", err)
	}
	m.saved, m.config = saved, config
	return nil
}
