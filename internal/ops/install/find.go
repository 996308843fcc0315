package install

import (
	"encoding/json"
	"os"
	"slices"

	"github.com/containernetworking/cni/libcni"

	"twill/internal/cni/flannel"
	"twill/subnet"
)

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
		configs = append(configs, Config{path, content.Name, slices.Contains(append(content.Plugins, content.plugin), plugin{flannel.Name})})
	}
	return configs, err
}
