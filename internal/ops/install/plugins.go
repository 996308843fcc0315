package install

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/cni"
	"twill/internal/cni/plugins"
	"twill/internal/cnistate"
	"twill/internal/cnistate/installed"
	"twill/internal/smallfile"
)

// versionTimeout bounds another plugin's answer to VERSION.
const versionTimeout = 10 * time.Second

// A program is a plugin that ADD runs from a file.
type program struct {
	// path is its place in the conflist.
	path, name string
	// refusal is what twill's plugin of this name would say to every pod.
	refusal error
}

// validate asks twill's plugin of an entry's type what it would say to every ADD.
func validate(network, version string, entry cni.Object, chained bool) error {
	plugin, ours := plugins.ByName[entry.Text("type")].(cni.Validator)
	if !ours {
		return nil
	}
	var declared struct{ Capabilities struct{ IPRanges bool } }
	if json.Unmarshal(entry.Bytes(), &declared) == nil && declared.Capabilities.IPRanges {
		entry = maps.Clone(entry)
		cni.Set(entry, "runtimeConfig", json.RawMessage(`{"ipRanges": [[{"subnet": "203.0.113.0/24"}]]}`))
	}
	call := &cni.Call{ID: cnistate.ID{Network: network, IfName: "eth0"}, Config: entry.Bytes(), Version: version}
	if chained {
		call.Previous = new(current.Result)
	}
	return plugin.Validate(call)
}

// isUnreadable reports whether an error is one that any plugin with these keys would give.
func isUnreadable(err error) bool {
	coded, ok := errors.AsType[*types.Error](err)
	return ok && coded.Code == types.ErrDecodingFailure
}

// A BinDir is the runtime's folder of plugins.
type BinDir struct {
	Path string
	// Installing says that twill's plugins are about to be copied there.
	Installing bool
	// Elsewhere names plugins that the runtime finds in another folder, or that come later.
	Elsewhere []string
	// InUse says that the node has this very conflist already, so that all it lacks must be elsewhere.
	InUse bool
}

// CheckPlugins returns what would fail every ADD, given the plugins that the node
// has. It can say nothing of a folder that it cannot see.
func (c Conflist) CheckPlugins(ctx context.Context, dir BinDir) error {
	if !dir.Installing && !smallfile.Exists(dir.Path) {
		return nil
	}
	for _, p := range c.programs {
		file := filepath.Join(dir.Path, p.name)
		_, absent := os.Lstat(file)
		var err error
		switch {
		case slices.Contains(dir.Elsewhere, p.name):
		case installed.IsPlugin(file) || dir.Installing && (slices.Contains(cnistate.OwnPluginNames, p.name) || absent != nil && cnistate.IsPluginName(p.name)):
			err = p.refusal
		case absent != nil && dir.InUse:
		case absent != nil:
			err = fmt.Errorf("there is no plugin %q in %s; install it there or remove the entry, "+
				"or if the runtime finds it elsewhere, name it in `twill install --plugins-elsewhere`", p.name, dir.Path)
		default:
			err = c.checkVersion(ctx, file)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", p.path, err)
		}
	}
	return nil
}

// checkVersion asks another project's plugin which versions it speaks. One that does
// not run here, as in a container that lacks its libraries, may still run on the node.
func (c Conflist) checkVersion(ctx context.Context, file string) error {
	ctx, cancel := context.WithTimeout(ctx, versionTimeout)
	defer cancel()
	info, err := invoke.GetVersionInfo(ctx, file, &invoke.DefaultExec{RawExec: &invoke.RawExec{Stderr: io.Discard}})
	if answered := err == nil; !answered || c.version == "" || slices.Contains(info.SupportedVersions(), c.version) {
		return nil
	}
	return fmt.Errorf("%s speaks CNI %q, and the conflist asks for %s; upgrade the plugin, or lower cniVersion", file, info.SupportedVersions(), c.version)
}
