//go:debug updatemaxprocs=0
//go:debug decoratemappings=0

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
	tuneRuntime()
	name := filepath.Base(os.Args[0])
	if plugins.ByName[name] == nil {
		name = cnistate.PluginFlannel
	}
	cni.Serve(plugins.ByName[name], "CNI plugin "+name+" from twill "+version)
}
