// Package leasecache keeps the node's last lease on disk, so that pods can start
// after a reboot while the store is out of reach.
package leasecache

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"

	"twill/internal/atomicfile"
	"twill/internal/model"
	"twill/subnet"
)

const (
	// File is in the state folder.
	File         = "lease.json"
	leaseVersion = 1
)

// A Cache is the file, as it was last read or written.
type Cache struct {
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

// Open reads the last lease. The store has the truth, so one that cannot be
// read costs only a warning.
func Open(dir string, log *slog.Logger) *Cache {
	c := &Cache{path: filepath.Join(dir, File), pod: os.Getenv("POD_UID")}
	err := c.load()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		log.Warn("ignoring the saved lease", "file", c.path, "error", err)
	}
	return c
}

func (c *Cache) load() error {
	text, err := os.ReadFile(c.path)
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
	c.saved, c.config = saved, config
	return nil
}

// ConfigSource says where the last lease's configuration came from, and so which store it is in.
func (c *Cache) ConfigSource() string { return c.saved.ConfigSource }

// Annotations returns those that the node had with its last lease.
func (c *Cache) Annotations() map[string]string { return c.saved.Annotations }

// Lease returns the last lease, unless it was another node's: disks get cloned.
// An empty name is that of a node that doesn't know its name yet.
func (c *Cache) Lease(name string) subnet.Lease {
	if name != "" && name != c.saved.Lease.Name {
		return subnet.Lease{}
	}
	return c.saved.Lease
}

// Config returns the configuration of the last lease, or nil if Lease has none.
func (c *Cache) Config(name string) *subnet.Config {
	if !c.Lease(name).HasSubnets() {
		return nil
	}
	return c.config
}

// Fallback returns the configuration and the lease to use until the store
// answers. The configuration is nil if the last lease cannot serve.
func (c *Cache) Fallback(config *subnet.Config, name string) (*subnet.Config, subnet.Lease) {
	// The saved configuration lacks a family in which the node has no subnet.
	if config == nil || c.config != nil && config.Text == c.config.Text {
		config = c.config
	}
	lease := c.Lease(name)
	// A new pod comes from a running API server, perhaps after the node was reset
	// and given another subnet. The same pod has been through a restart or a reboot.
	if !lease.HasSubnets() || c.saved.Unleased || c.saved.Pod != c.pod {
		return nil, lease
	}
	for family, held := range lease.Subnets() {
		if held.IsValid() != config.Networks.Has(subnet.Family(family)) || held.IsValid() && !config.Networks.Covers(held) {
			return nil, lease
		}
	}
	return config, lease
}

// Void keeps the last lease from being the fallback. It is still the one to ask for.
func (c *Cache) Void() error {
	if c.config == nil {
		return nil
	}
	saved := c.saved
	saved.Unleased = true
	return c.save(saved, c.config)
}

// Save saves the lease of the plan in force.
func (c *Cache) Save(pass *model.Pass, lease subnet.Lease) error {
	return c.save(savedLease{
		Version: leaseVersion, Pod: c.pod, Networks: pass.Config.Networks, ConfigSource: pass.Config.Source, Config: pass.Config.Text,
		Lease: lease, Annotations: pass.Node.Annotations,
	}, pass.Config)
}

func (c *Cache) save(saved savedLease, config *subnet.Config) error {
	if reflect.DeepEqual(saved, c.saved) {
		return nil
	}
	text, err := json.MarshalIndent(saved, "", "  ")
	if err != nil {
		return err
	}
	if err := atomicfile.Write(c.path, text, 0o600); err != nil {
		return fmt.Errorf("%w; make it writable, or point --state-dir at a folder that is", err)
	}
	c.saved, c.config = saved, config
	return nil
}
