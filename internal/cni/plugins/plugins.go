// Package plugins lists the plugins, for the program that runs them and for the
// installer that checks their configuration.
package plugins

import (
	"twill/internal/cni"
	"twill/internal/cni/bandwidth"
	"twill/internal/cni/bridge"
	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/loopback"
	"twill/internal/cni/macvlan"
	"twill/internal/cni/portmap"
	"twill/internal/cni/static"
	"twill/internal/cni/tuning"
	"twill/internal/cnistate"
)

// ByName holds each plugin under its type in a configuration.
var ByName = map[string]cni.Plugin{
	cnistate.PluginFlannel:   flannel.Plugin{},
	cnistate.PluginBridge:    bridge.Plugin{},
	cnistate.PluginOwnBridge: bridge.Plugin{},
	cnistate.PluginHostLocal: hostlocal.Plugin{},
	cnistate.PluginStatic:    static.Plugin{},
	cnistate.PluginBandwidth: bandwidth.Plugin{},
	cnistate.PluginPortmap:   portmap.Plugin{},
	cnistate.PluginMacvlan:   macvlan.Plugin{},
	cnistate.PluginTuning:    tuning.Plugin{},
	cnistate.PluginLoopback:  loopback.Plugin{},
}
