// Package cnistate owns the CNI plugin's names, folders and file formats, for
// both programs: attachments, reserved addresses, delegates' configurations and
// the entries behind the plugin's nftables tables.
//
// The files are not synced to disk. A power loss ends every pod, so what they
// described is gone too, and their readers accept one that was cut short.
package cnistate

import "slices"

// Where runtimes look, and what Flannel calls its conflist.
const (
	DefaultBinDir       = "/opt/cni/bin"
	DefaultConfDir      = "/etc/cni/net.d"
	DefaultConflistName = "10-flannel.conflist"
)

// The plugins' types in a configuration, which are also their file names.
const (
	PluginFlannel   = "flannel"
	PluginBandwidth = "bandwidth"
	PluginStatic    = "static"
	PluginBridge    = "bridge"
	PluginHostLocal = "host-local"
	PluginLoopback  = "loopback"
	PluginMacvlan   = "macvlan"
	PluginPortmap   = "portmap"
	PluginTuning    = "tuning"
	// PluginOwnBridge is a name for the bridge plugin that no other program takes.
	PluginOwnBridge = "twill-bridge"
)

var (
	// SharedPluginNames are the reference plugins' too, and are left to whoever has them.
	SharedPluginNames = []string{PluginBandwidth, PluginBridge, PluginHostLocal, PluginLoopback, PluginMacvlan, PluginPortmap, PluginStatic, PluginTuning}
	// OwnPluginNames are always twill's. The one that a conflist calls comes last.
	OwnPluginNames = []string{PluginOwnBridge, PluginFlannel}
)

// IsPluginName reports whether twill's plugin may be installed under a name.
func IsPluginName(name string) bool {
	return slices.Contains(OwnPluginNames, name) || slices.Contains(SharedPluginNames, name)
}

// IsBridgePlugin reports whether a type is one of the bridge plugin's names.
func IsBridgePlugin(kind string) bool { return kind == PluginBridge || kind == PluginOwnBridge }
