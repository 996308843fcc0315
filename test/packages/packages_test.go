//go:build e2e

// Package packages installs twill as its users do, outside the checkout, and
// runs a network on what was installed. Run it with `make test-packages`.
package packages

import (
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

const version = "v9.8.7"

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestInstalledCopiesCarryTraffic(t *testing.T) {
	checkout, err := filepath.Abs("../..")
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	sh(t, dir, `git clone --quiet "file://$1" clone
		make -C clone build dist ARCHES="$2" VERSION="$3"
		make -C clone install PREFIX="$PWD/prefix"
		mv clone/dist downloads
		rm -rf clone
		cd downloads
		sha256sum --check SHA256SUMS
		tar -xzf "twill-$3-linux-$2.tar.gz"`, checkout, runtime.GOARCH, version)

	for name, bin := range map[string]string{"from a clone": "prefix/bin", "from an archive": "downloads/twill-" + version} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("TWILL_BIN", filepath.Join(dir, bin))
			if got := sh(t, "/", `"$TWILL_BIN/twill" --version`); got != version {
				t.Errorf("the version is %q, want %q", got, version)
			}
			nodes := lab.New(t).AddNodes(2)
			lab.Reach(t, nodes[0].AddPod(), nodes[1].AddPod())
		})
	}

	t.Run("under systemd", func(t *testing.T) {
		sandbox.Tool(t, "/lib/systemd/systemd")
		archive := filepath.Join(dir, "downloads/twill-"+version)
		t.Setenv("TWILL_BIN", archive)
		c := lab.New(t, lab.Options{Etcd: true})
		guest := vm.Start(t, vm.Options{
			Command:   []string{"testdata/systemd.sh", archive},
			Namespace: c.Underlay.Switch, Taps: []string{c.Underlay.AddTap()},
			Env: []string{
				"ADDRESS=" + c.Underlay.Reserve()[0].String(), "GATEWAY=" + c.Underlay.Gateway(lab.IPv4).String(),
				"POD=" + c.AddNode().AddPod().IP(lab.IPv4).String(),
			},
		})
		if err := guest.Wait(); err != nil {
			t.Fatalf("%v\n%s", err, guest.Console())
		}
	})
}

func sh(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	cmd := exec.Command("sh", append([]string{"-ec", script, "sh"}, args...)...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return strings.TrimSpace(string(out))
}
