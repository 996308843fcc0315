// Package install puts the plugin and its conflist where a container runtime
// finds them. A runtime may be starting pods
// meanwhile, so each file appears whole, by rename.
package install

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"twill/internal/atomicfile"
	"twill/internal/cnistate"
	"twill/internal/cnistate/installed"
)

// Plugins copies the plugin at source into dir under each of its names. It
// returns those that it installed, and those that it left to other plugins.
//
// Links would save space, but then a plain cp of another plugin over one name,
// which is how Flannel installs its own, would replace them all.
func Plugins(source, dir string) (copied, left []string, err error) {
	program, err := os.ReadFile(source)
	if err != nil {
		return nil, nil, err
	}
	if !installed.IsPlugin(source) {
		return nil, nil, fmt.Errorf("%s is not twill's plugin", source)
	}
	for _, name := range cnistate.SharedPluginNames {
		path := filepath.Join(dir, name)
		if _, err := os.Lstat(path); err == nil && !installed.IsPlugin(path) {
			left = append(left, name)
		} else {
			copied = append(copied, name)
		}
	}
	copied = append(copied, cnistate.OwnPluginNames...)
	for _, name := range copied {
		if err := replace(filepath.Join(dir, name), program, 0o755); err != nil {
			return nil, nil, err
		}
	}
	return copied, left, nil
}

// replace writes a file unless it is right already, as after a restart of the node.
func replace(path string, content []byte, mode fs.FileMode) error {
	if info, err := os.Lstat(path); err == nil && info.Mode() == mode && info.Size() == int64(len(content)) {
		if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
			return nil
		}
	}
	return atomicfile.Write(path, content, mode)
}
