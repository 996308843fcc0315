package install

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/version"

	"twill/internal/cni"
	"twill/internal/cni/bandwidth"
	"twill/internal/cni/bridge"
	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/macvlan"
	"twill/internal/cni/portmap"
	"twill/internal/cni/static"
	"twill/internal/cni/tuning"
	"twill/internal/cnistate"
	"twill/subnet"
)

// DefaultConflist is the manifest's. Its version is the newest that containerd 1.6 accepts.
const DefaultConflist = `{
  "name": "cbr0",
  "cniVersion": "1.0.0",
  "plugins": [
    {
      "type": "flannel",
      "capabilities": {"portMappings": true, "bandwidth": true},
      "delegate": {"hairpinMode": true, "isDefaultGateway": true}
    }
  ]
}
`

// A Conflist is a network configuration list that a runtime will accept.
type Conflist struct {
	text []byte
	// Warnings names each key that is likely a mistake.
	Warnings []string
	// version is empty if the runtime chooses.
	version  string
	programs []program
}

type listKeys struct {
	Plugins                []cni.Object    `json:"plugins"`
	DisableCheck           json.RawMessage `json:"disableCheck"`
	DisableGC              json.RawMessage `json:"disableGC"`
	LoadOnlyInlinedPlugins json.RawMessage `json:"loadOnlyInlinedPlugins"`
}

// unknownKeys holds the check for each kind of plugin whose keys twill knows.
var unknownKeys = map[string]func(path string, text []byte) []string{
	cnistate.PluginFlannel:   cni.UnknownKeys[flannel.Config],
	cnistate.PluginBridge:    cni.UnknownKeys[bridge.Config],
	cnistate.PluginHostLocal: cni.UnknownKeys[hostlocal.Config],
	cnistate.PluginMacvlan:   cni.UnknownKeys[macvlan.Config],
	cnistate.PluginStatic:    cni.UnknownKeys[static.Config],
	cnistate.PluginBandwidth: cni.UnknownKeys[bandwidth.Config],
	cnistate.PluginPortmap:   cni.UnknownKeys[portmap.Config],
	cnistate.PluginTuning:    cni.UnknownKeys[tuning.Config],
}

// ParseConflist checks a conflist. It refuses what a runtime would, and what would
// fail every ADD on any node. CheckPlugins does the rest.
func ParseConflist(text []byte) (Conflist, error) {
	c := Conflist{text: subnet.TrimByteOrderMark(text)}
	var list cni.Object
	if err := json.Unmarshal(c.text, &list); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return c, fmt.Errorf("line %d: %w; correct the JSON, and save it as UTF-8", 1+bytes.Count(c.text[:syntax.Offset], []byte("\n")), err)
		}
		return c, errors.New("want a JSON object, in braces")
	}
	// Unlike plugins, runtimes read the list's own keys in one letter case only.
	for _, key := range []string{"name", "cniVersion", "plugins"} {
		if given := list.Key(key); given != "" && given != key {
			cni.Set(list, key, list[given])
			c.text = list.Bytes()
		}
	}
	if name := list.Text("name"); !cni.IsName(name) {
		return c, fmt.Errorf(`name: %q is not a network's name; use letters, digits, "_", "." and "-", as in "cbr0"`, name)
	}
	switch given, known := list.Text("cniVersion"), version.All.SupportedVersions(); {
	case list["cniVersion"] != nil && !slices.Contains(known, given):
		return c, fmt.Errorf("cniVersion: %s is not one of %q", list["cniVersion"], known)
	case given == "" && list["cniVersions"] == nil:
		c.Warnings = append(c.Warnings, `there is no "cniVersion", so results take the 0.1.0 format; set it to "1.0.0"`)
	}
	c.Warnings = append(c.Warnings, cni.UnknownKeys[listKeys]("", c.text)...)

	if list["cniVersions"] == nil {
		c.version = cmp.Or(list.Text("cniVersion"), "0.1.0")
	}

	var keys listKeys
	if err := json.Unmarshal(c.text, &keys); err != nil || len(keys.Plugins) == 0 {
		return c, errors.New(`plugins: want a list with an object for each plugin, such as [{"type": "flannel"}]`)
	}
	for i, plugin := range keys.Plugins {
		path := fmt.Sprintf("plugins[%d]", i)
		if plugin.Text("type") == "" {
			return c, fmt.Errorf("%s.type: missing; name the plugin", path)
		}
		c.inspect(path, plugin, "")
	}
	loaded, err := libcni.NetworkConfFromBytes(c.text)
	if err != nil {
		return c, err
	}
	// A plugin gets its entry as the runtime's reader wrote it out again, with 1400 for 1400.0.
	for i, entry := range loaded.Plugins {
		var plugin cni.Object
		if err := json.Unmarshal(entry.Bytes, &plugin); err != nil {
			return c, err
		}
		path, kind := fmt.Sprintf("plugins[%d]", i), plugin.Text("type")
		refusal := validate(loaded.Name, loaded.CNIVersion, plugin, i > 0)
		if refusal != nil && (isUnreadable(refusal) || slices.Contains(cnistate.OwnPluginNames, kind)) {
			return c, fmt.Errorf("%s: %w", path, refusal)
		}
		c.programs = append(append(c.programs, program{path, kind, refusal}), calledBy(path, plugin)...)
	}
	return c, nil
}

// calledBy returns the programs that a plugin is known to run in its turn.
func calledBy(path string, plugin cni.Object) (programs []program) {
	kind := plugin.Text("type")
	if !slices.Contains([]string{cnistate.PluginFlannel, cnistate.PluginBridge, cnistate.PluginMacvlan, "ptp", "ipvlan"}, kind) {
		return nil
	}
	var inner struct{ Delegate, IPAM struct{ Type string } }
	_ = json.Unmarshal(plugin.Bytes(), &inner) // The plugin judges its own keys.
	if name := inner.Delegate.Type; kind == cnistate.PluginFlannel && name != "" && !cnistate.IsBridgePlugin(name) {
		programs = append(programs, program{path: path + ".delegate", name: name})
	}
	if name := inner.IPAM.Type; name != "" && !cnistate.IsPluginName(name) {
		programs = append(programs, program{path: path + ".ipam", name: name})
	}
	return programs
}

// inspect warns of the unknown keys of a plugin, and of those it delegates to.
func (c *Conflist) inspect(path string, plugin cni.Object, defaultType string) {
	kind := cmp.Or(plugin.Text("type"), defaultType)
	if check := unknownKeys[kind]; check != nil {
		c.Warnings = append(c.Warnings, check(path, plugin.Bytes())...)
	} else if tidy := strings.ToLower(strings.Trim(kind, " .")); unknownKeys[tidy] != nil {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%s.type: %q must match a plugin's file name exactly; write %q", path, kind, tidy))
	}
	for _, inner := range []struct{ key, underFlannel string }{{"delegate", cnistate.PluginBridge}, {"ipam", cnistate.PluginHostLocal}} {
		var object cni.Object
		if json.Unmarshal(plugin[plugin.Key(inner.key)], &object) != nil {
			continue
		}
		if kind != cnistate.PluginFlannel {
			inner.underFlannel = ""
		}
		c.inspect(path+"."+inner.key, object, inner.underFlannel)
	}
}

// Install writes the conflist to path.
func (c Conflist) Install(path string) error { return replace(path, c.text, 0o644) }

// IsAt reports whether the file at path is this conflist.
func (c Conflist) IsAt(path string) bool {
	text, err := os.ReadFile(path)
	return err == nil && bytes.Equal(text, c.text)
}
