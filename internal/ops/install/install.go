// Package install puts the plugin and its conflist where a container runtime
// finds them, and recognises them there. A runtime may be starting pods
// meanwhile, so each file appears whole, by rename.
package install

import (
	"bytes"
	"debug/buildinfo"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/renameio/v2"

	"twill/internal/cni/bridge"
	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/loopback"
	"twill/internal/cni/macvlan"
	"twill/internal/cni/portmap"
	"twill/internal/cni/tuning"
)

// Where runtimes look, and what Flannel calls its conflist.
const (
	DefaultBinDir       = "/opt/cni/bin"
	DefaultConfDir      = "/etc/cni/net.d"
	DefaultConflistName = "10-flannel.conflist"
)

// pluginPackage identifies twill's plugin, of any release, by its build information.
const pluginPackage = "twill/cmd/cni"

var (
	// sharedNames are the reference plugins' too, and are left to whoever has them.
	sharedNames = []string{bridge.Name, hostlocal.Name, loopback.Name, macvlan.Name, portmap.Name, tuning.Name}
	// ownNames are always taken. The one that a conflist calls comes last.
	ownNames = []string{bridge.OwnName, flannel.Name}
)

// IsPluginName reports whether twill's plugin may be installed under a name.
func IsPluginName(name string) bool {
	return slices.Contains(ownNames, name) || slices.Contains(sharedNames, name)
}

// IsPlugin reports whether the file at path is twill's plugin.
func IsPlugin(path string) bool {
	info, err := buildinfo.ReadFile(path)
	return err == nil && info.Path == pluginPackage
}

// Plugins copies the plugin at source into dir under each of its names. It
// returns those that it installed, and those that it left to other plugins.
//
// Links would save space, but then a plain cp of another plugin over one name,
// which is how Flannel installs its own, would replace them all.
func Plugins(source, dir string) (installed, left []string, err error) {
	program, err := os.ReadFile(source)
	if err != nil {
		return nil, nil, err
	}
	if !IsPlugin(source) {
		return nil, nil, fmt.Errorf("%s is not twill's plugin", source)
	}
	for _, name := range sharedNames {
		path := filepath.Join(dir, name)
		if _, err := os.Lstat(path); err == nil && !IsPlugin(path) {
			left = append(left, name)
		} else {
			installed = append(installed, name)
		}
	}
	installed = append(installed, ownNames...)
	for _, name := range installed {
		if err := replace(filepath.Join(dir, name), program, 0o755); err != nil {
			return nil, nil, err
		}
	}
	return installed, left, nil
}

// replace writes a file unless it is right already, as after a restart of the node.
func replace(path string, content []byte, mode fs.FileMode) error {
	if info, err := os.Lstat(path); err == nil && info.Mode() == mode && info.Size() == int64(len(content)) {
		if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
			return nil
		}
	}
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(dir), renameio.WithStaticPermissions(mode))
	if err == nil {
		defer func() { _ = file.Cleanup() }()
		if _, err = file.Write(content); err == nil {
			err = file.CloseAtomicallyReplace()
		}
	}
	if err != nil {
		return fmt.Errorf("install %s: %w", path, err)
	}
	return nil
}
