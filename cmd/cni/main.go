// Command twill-cni is twill's CNI plugin. It is whichever plugin it is called
// as, and flannel under any other name.
package main

import (
	"os"
	"path/filepath"

	"twill/internal/cni"
	"twill/internal/cni/plugins"
	"twill/internal/cnistate"
)

// version is set by the linker.
var version = "devel"

func main() {
	growStack(false)
	name := filepath.Base(os.Args[0])
	if plugins.ByName[name] == nil {
		name = cnistate.PluginFlannel
	}
	cni.Serve(plugins.ByName[name], "CNI plugin "+name+" from twill "+version)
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
