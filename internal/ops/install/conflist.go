package install

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/cni/pkg/version"

	"twill/internal/cni"
	"twill/internal/cni/bridge"
	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/macvlan"
	"twill/internal/cni/portmap"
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
      "capabilities": {"portMappings": true},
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
	// Unsupported holds the settings that work with Flannel's plugin, but not with twill's.
	Unsupported []error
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
	cnistate.PluginPortmap:   cni.UnknownKeys[portmap.Config],
	cnistate.PluginTuning:    cni.UnknownKeys[tuning.Config],
}

// ParseConflist checks a conflist. It refuses only what a runtime would.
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
	if name := list.Text("name"); utils.ValidateNetworkName(name) != nil {
		return c, fmt.Errorf(`name: %q is not a network's name; use letters, digits, "_", "." and "-", as in "cbr0"`, name)
	}
	switch given, known := list.Text("cniVersion"), version.All.SupportedVersions(); {
	case list["cniVersion"] != nil && !slices.Contains(known, given):
		return c, fmt.Errorf("cniVersion: %s is not one of %q", list["cniVersion"], known)
	case given == "" && list["cniVersions"] == nil:
		c.Warnings = append(c.Warnings, `there is no "cniVersion", so results take the 0.1.0 format; set it to "1.0.0"`)
	}
	c.Warnings = append(c.Warnings, cni.UnknownKeys[listKeys]("", c.text)...)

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
	// The runtimes' own reader has the last word.
	_, err := libcni.NetworkConfFromBytes(c.text)
	return c, err
}

// inspect warns of the unknown keys of a plugin, and of those it delegates to.
func (c *Conflist) inspect(path string, plugin cni.Object, defaultType string) {
	kind := cmp.Or(plugin.Text("type"), defaultType)
	if check := unknownKeys[kind]; check != nil {
		c.Warnings = append(c.Warnings, check(path, plugin.Bytes())...)
	} else if tidy := strings.ToLower(strings.Trim(kind, " .")); unknownKeys[tidy] != nil {
		c.Warnings = append(c.Warnings, fmt.Sprintf("%s.type: %q must match a plugin's file name exactly; write %q", path, kind, tidy))
	}
	switch kind {
	case cnistate.PluginFlannel:
		var config struct{ Delegate bridge.Config }
		_ = json.Unmarshal(plugin.Bytes(), &config) // Another delegate's keys may have other types.
		if err := cni.RequireNFTables("ipMasqBackend", config.Delegate.IPMasqBackend); err != nil {
			c.Unsupported = append(c.Unsupported, err)
		}
	case cnistate.PluginPortmap:
		if err := portmap.CheckConfig(plugin.Bytes()); err != nil {
			c.Warnings = append(c.Warnings, fmt.Sprintf("%v (twill leaves a node's own portmap in place, so this concerns only nodes that have none)", err))
		}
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
