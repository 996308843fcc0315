package install

import (
	"os"
	"path/filepath"

	"twill/internal/cnistate"
	"twill/internal/cnistate/installed"
	"twill/internal/subsystem"
)

// RemoveConflists removes the conflists that call twill's plugin, with their networks'
// address files. It is the first step of an uninstall, so that no pod arrives meanwhile.
func RemoveConflists(r *subsystem.Removal) error {
	if !installed.OwnsNetwork(r.CNIBinDir) {
		return nil
	}
	configs, err := installed.Configs(r.CNIConfDir)
	var paths []string
	for _, config := range configs {
		if !config.Flannel {
			continue
		}
		paths = append(paths, config.Path)
		if filepath.IsLocal(config.Network) && filepath.Base(config.Network) == config.Network && config.Network != "." {
			paths = append(paths, filepath.Join(cnistate.AddressDir, config.Network))
		}
	}
	if len(paths) > 0 {
		r.Files(append(paths, cnistate.DelegateDir)...)
	}
	return err
}

// RemovePlugins removes each copy of twill's plugin. It comes after all else has
// gone, since the plugin is the proof that the rest is twill's.
func RemovePlugins(r *subsystem.Removal) {
	for _, name := range installed.Plugins(r.CNIBinDir) {
		r.Files(filepath.Join(r.CNIBinDir, name))
	}
	if !r.DryRun {
		_ = os.Remove(cnistate.AddressDir) // It stays if it holds another network.
	}
}
