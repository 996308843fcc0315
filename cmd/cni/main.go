// Command twill-cni is twill's CNI plugin. It is whichever plugin it is called
// as, and flannel under any other name.
package main

import (
	"os"
	"path/filepath"

	"twill/internal/cni"
	"twill/internal/cni/bridge"
	"twill/internal/cni/flannel"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/loopback"
	"twill/internal/cni/macvlan"
	"twill/internal/cni/portmap"
	"twill/internal/cni/tuning"
	"twill/internal/cnistate"
)

// version is set by the linker.
var version = "devel"

var plugins = map[string]cni.Plugin{
	cnistate.PluginFlannel:   flannel.Plugin{},
	cnistate.PluginBridge:    bridge.Plugin{},
	cnistate.PluginOwnBridge: bridge.Plugin{},
	cnistate.PluginHostLocal: hostlocal.Plugin{},
	cnistate.PluginPortmap:   portmap.Plugin{},
	cnistate.PluginMacvlan:   macvlan.Plugin{},
	cnistate.PluginTuning:    tuning.Plugin{},
	cnistate.PluginLoopback:  loopback.Plugin{},
}

func main() {
	growStack(false)
	name := filepath.Base(os.Args[0])
	if plugins[name] == nil {
		name = cnistate.PluginFlannel
	}
	cni.Serve(plugins[name], "CNI plugin "+name+" from twill "+version)
}

// growStack has the runtime enlarge the stack once, while there is nothing on it
// to move. The netlink library keeps 64 KiB there, and each step on the way would
// page in the tables of every function then running.
//
//go:noinline
func growStack(touch bool) {
	if touch {
		var frame [96 << 10]byte
		_, _ = os.Stdin.Read(frame[:])
	}
}
