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
)

// version is set by the linker.
var version = "devel"

var plugins = map[string]cni.Plugin{
	flannel.Name:   flannel.Plugin{},
	bridge.Name:    bridge.Plugin{},
	bridge.OwnName: bridge.Plugin{},
	hostlocal.Name: hostlocal.Plugin{},
	portmap.Name:   portmap.Plugin{},
	macvlan.Name:   macvlan.Plugin{},
	tuning.Name:    tuning.Plugin{},
	loopback.Name:  loopback.Plugin{},
}

func main() {
	name := filepath.Base(os.Args[0])
	if plugins[name] == nil {
		name = flannel.Name
	}
	cni.Serve(plugins[name], "CNI plugin "+name+" from twill "+version)
}
