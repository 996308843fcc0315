// Package installed finds twill's plugin and its conflists on a node. It is apart
// from cnistate so that the plugin does not link a reader of executables.
package installed

import (
	"debug/buildinfo"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"

	"github.com/containernetworking/cni/libcni"

	"twill/internal/cnistate"
	"twill/subnet"
)

// pluginPackage identifies twill's plugin, of any release, by its build information.
const pluginPackage = "twill/cmd/cni"

// IsPlugin reports whether the file at path is twill's plugin.
func IsPlugin(path string) bool {
	info, err := buildinfo.ReadFile(path)
	return err == nil && info.Path == pluginPackage
}

// Plugins returns the names under which twill's plugin is installed in dir.
func Plugins(dir string) (names []string) {
	files, _ := os.ReadDir(dir) // With no folder there are no plugins.
	for _, file := range files {
		if IsPlugin(filepath.Join(dir, file.Name())) {
			names = append(names, file.Name())
		}
	}
	return names
}

// OwnsNetwork reports whether the flannel plugin in dir is twill's. Only then are
// the conflists that call it, their address files and the pods' bridge twill's too.
func OwnsNetwork(dir string) bool { return IsPlugin(filepath.Join(dir, cnistate.PluginFlannel)) }

// A Config is a file in which a runtime finds a network.
type Config struct {
	Path, Network string
	// Flannel says that it calls the flannel plugin.
	Flannel bool
}

// Configs lists the network configurations in dir as a runtime does: the first
// is the one in use.
func Configs(dir string) ([]Config, error) {
	paths, err := libcni.ConfFiles(dir, []string{".conf", ".conflist", ".json"})
	slices.Sort(paths)
	var configs []Config
	for _, path := range paths {
		type plugin struct{ Type string }
		var content struct {
			plugin
			Name    string
			Plugins []plugin
		}
		text, _ := os.ReadFile(path)
		_ = json.Unmarshal(subnet.TrimByteOrderMark(text), &content) // What cannot be read calls nothing.
		configs = append(configs, Config{path, content.Name, slices.Contains(append(content.Plugins, content.plugin), plugin{cnistate.PluginFlannel})})
	}
	return configs, err
}
