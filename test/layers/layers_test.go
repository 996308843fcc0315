// Package layers holds the tree to the layers that docs/architecture.md draws.
package layers

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// firewall keeps the nftables table to which other subsystems add their parts.
const firewall = "internal/subsystem/firewall"

// layers lists folders from the top down. A package is in the layer of its
// longest match, and imports only from that layer and those below. A final slash
// matches only what is beneath a folder.
var layers = [][]string{
	{"cmd", "deploy/mkimage"},
	{"internal/ops"},
	{"internal/agent"},
	{"internal/subsystem/", "internal/backendset"},
	{firewall},
	{"backend/", "subnet/", "internal/cni", "internal/peers"},
	{"backend", "internal/endpoints", "internal/flannel", "internal/leasecache", "internal/podrules", "internal/probe", "internal/underlay"},
	{"internal/subsystem", "internal/status", "internal/lookup"},
	{"internal/kubewatch", "internal/kubeapi", "internal/cnistate", "internal/model"},
	{"internal/linux"},
	{
		"subnet", "deploy", "internal/atomicfile", "internal/backoff", "internal/control", "internal/job", "internal/journal",
		"internal/connections", "internal/finding", "internal/instance", "internal/prefixset", "internal/smallfile", "internal/suggest",
	},
}

func within(pkg, folder string) bool {
	return pkg == folder || strings.HasPrefix(pkg, strings.TrimSuffix(folder, "/")+"/")
}

func layerOf(pkg string) (layer int, found bool) {
	longest := 0
	for i, folders := range layers {
		for _, folder := range folders {
			if within(pkg, folder) && len(folder) > longest {
				layer, longest = i, len(folder)
			}
		}
	}
	return layer, longest > 0
}

// subsystemOf returns the folder of the subsystem that a package is part of, or "".
func subsystemOf(pkg string) string {
	rest, found := strings.CutPrefix(pkg, "internal/subsystem/")
	if !found || pkg == firewall {
		return ""
	}
	name, _, _ := strings.Cut(rest, "/")
	return name
}

// objection says why one package may not import another, or returns "".
func objection(from, to string) string {
	fromLayer, _ := layerOf(from)
	toLayer, known := layerOf(to)
	switch {
	case !known:
		return "it is in no layer"
	case toLayer < fromLayer:
		return "it is in a higher layer"
	case within(to, "internal/cni") && !within(from, "internal/cni") && from != "cmd/cni" && from != "internal/ops/install":
		return "only cmd/cni and the installer import the plugins; their files are in internal/cnistate"
	case within(to, "internal/subsystem/") && from == "internal/agent":
		return "the agent reaches subsystems only through their contract"
	case subsystemOf(to) != "" && subsystemOf(from) != "" && subsystemOf(to) != subsystemOf(from):
		return "subsystems meet only in the pass, and in the list in cmd/agent"
	}
	return ""
}

// list returns what `go list` gives in one field for each of the product's packages.
func list(t *testing.T, field string) map[string][]string {
	t.Helper()
	out, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .`+field+` " "}}`, "twill/...").Output()
	if err != nil {
		t.Fatal(err)
	}
	packages := map[string][]string{}
	for line := range strings.Lines(string(out)) {
		names := strings.Fields(line)
		if pkg := strings.TrimPrefix(names[0], "twill/"); !within(pkg, "test") && !within(pkg, "internal/lab") {
			packages[pkg] = names[1:]
		}
	}
	return packages
}

func TestEachPackageImportsOnlyFromBelow(t *testing.T) {
	for from, imports := range list(t, "Imports") {
		if _, known := layerOf(from); !known {
			t.Errorf("%s is in no layer; add it to this test and to docs/architecture.md", from)
		}
		for _, path := range imports {
			if to, own := strings.CutPrefix(path, "twill/"); own && objection(from, to) != "" {
				t.Errorf("%s imports %s, but %s", from, to, objection(from, to))
			}
		}
	}
}

func TestWrongImportsAreFound(t *testing.T) {
	for _, pair := range [][2]string{
		{"internal/model", "internal/agent"},
		{"backend/vxlan", "internal/subsystem/policy"},
		{"internal/agent", "internal/subsystem/fastpath"},
		{"internal/subsystem/fastpath", "internal/subsystem/policy/ruleset"},
		{"internal/subsystem/podbridge", "internal/cni/bridge"},
		{"internal/agent", "internal/lab"},
	} {
		if objection(pair[0], pair[1]) == "" {
			t.Errorf("%s may import %s", pair[0], pair[1])
		}
	}
}

// The plugin starts for every pod, and pays for each package's initialisation.
func TestThePluginLinksNoServersClient(t *testing.T) {
	linked := list(t, "Deps")["cmd/cni"]
	if !slices.Contains(linked, "github.com/vishvananda/netlink") {
		t.Fatalf("these are not the plugin's dependencies: %v", linked)
	}
	for _, pkg := range linked {
		for _, heavy := range []string{"k8s.io", "go.etcd.io", "google.golang.org", "github.com/osrg", "github.com/prometheus", "net/http"} {
			if within(pkg, heavy) {
				t.Errorf("the plugin links %s", pkg)
			}
		}
	}
}

// The agent's binary is most of its memory.
func TestOnlyTheClustersProgramLinksKubernetesTypesAndExec(t *testing.T) {
	linked := list(t, "Deps")
	for _, heavy := range []string{"k8s.io/api/core/v1", "k8s.io/client-go/tools/remotecommand"} {
		if slices.Contains(linked["cmd/agent"], heavy) || !slices.Contains(linked["cmd/kubectl-twill"], heavy) {
			t.Errorf("%s belongs in kubectl-twill alone", heavy)
		}
	}
}
