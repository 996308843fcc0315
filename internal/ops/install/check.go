package install

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"

	"twill/internal/cni"
	"twill/internal/cnistate"
	"twill/internal/cnistate/installed"
	"twill/internal/smallfile"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/subnet"
)

// Check is doctor's look at what a runtime needs to start a pod. A node with no
// conflist for flannel is fine: Canal and Docker hosts have none.
func Check(ctx context.Context, node *subsystem.Examination) status.Check {
	const check = "plugin"
	text, err := os.ReadFile(node.SubnetFile)
	if err == nil {
		_, err = subnet.ParseEnv(text)
	}
	if err != nil {
		return status.Failed(check, "pods cannot start without a valid %s (%v); the agent writes it once the node has a lease", node.SubnetFile, err)
	}
	files, err := installed.Configs(node.CNIConfDir)
	if err != nil {
		return status.Failed(check, "%v; point --cni-conf-dir at the runtime's folder", err)
	}
	ours := slices.IndexFunc(files, func(file installed.Config) bool { return file.Flannel })
	switch {
	case len(files) == 0 && node.Store == status.Kubernetes:
		return status.Failed(check, "%s holds no CNI configuration, so no pod can start; restart the agent's pod, or run `twill install`", node.CNIConfDir)
	case ours < 0:
		return status.Checked(check, "no conflist in "+node.CNIConfDir+" calls the flannel plugin")
	case ours > 0 && !strings.Contains(filepath.Base(files[0].Path), "multus"): // Multus goes first by design.
		return status.Failed(check, "the runtime takes the first CNI configuration by name, and %s comes before %s; remove it, and restart the pods that it attached",
			files[0].Path, filepath.Base(files[ours].Path))
	// The agent's container cannot see the folder of plugins.
	case smallfile.Exists(node.CNIBinDir) && !smallfile.Exists(filepath.Join(node.CNIBinDir, cnistate.PluginFlannel)):
		return status.Failed(check, "%s has no flannel plugin, so no pod can start; restart the agent's pod, or run `twill install`", node.CNIBinDir)
	}
	if err := checkInstalled(ctx, files[ours].Path, node.CNIBinDir); err != nil {
		return status.Failed(check, "no pod can start with %s: %v", files[ours].Path, err)
	}
	return status.Checked(check, files[ours].Path+" is in use")
}

// checkInstalled reads a file as a runtime does, which is less forgiving than the installer.
func checkInstalled(ctx context.Context, path, binDir string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if filepath.Ext(path) != ".conflist" {
		var plugin cni.Object
		if err := json.Unmarshal(text, &plugin); err != nil {
			return err
		}
		list := cni.Object{}
		cni.Set(list, "name", plugin.Text("name"))
		cni.Set(list, "cniVersion", cmp.Or(plugin.Text("cniVersion"), "0.1.0"))
		cni.Set(list, "plugins", []cni.Object{plugin})
		text = list.Bytes()
	}
	conflist, err := ParseConflist(text)
	if err != nil {
		return err
	}
	if _, err := libcni.NetworkConfFromBytes(text); err != nil {
		return fmt.Errorf("%w; `twill install --conflist` puts such a file right", err)
	}
	return conflist.CheckPlugins(ctx, BinDir{Path: binDir})
}
