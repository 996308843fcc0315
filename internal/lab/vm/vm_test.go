package vm_test

import (
	"strings"
	"testing"

	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestRerunBringsTheKernelAndItsModules(t *testing.T) {
	t.Parallel()
	if vm.Rerun(t, vm.Linux612) {
		return
	}
	release := sandbox.NewHost(t).Sh("ip link add wg0 type wireguard; uname -r")
	if !strings.HasPrefix(release, "6.12.") {
		t.Errorf("running on %s", release)
	}
}

func TestGuestReportsItsCommandsFailure(t *testing.T) {
	t.Parallel()
	guest := vm.Start(t, vm.Options{Command: []string{"sh", "-c", `echo "$WORDS"; exit 3`}, Env: []string{"WORDS=it's $here"}})
	if err := guest.Wait(); err == nil || !strings.Contains(err.Error(), "status 3") {
		t.Errorf("got %v", err)
	}
	if !strings.Contains(guest.Console(), "it's $here") {
		t.Errorf("the console shows:\n%s", guest.Console())
	}
}
