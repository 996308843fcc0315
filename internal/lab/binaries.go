package lab

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

// binVar names a directory that holds twill, twill-cni and, for tests built with
// -race, twill-race. make sets it, so that all packages share one build.
const binVar = "TWILL_BIN"

// Binary returns the path of "twill", "twill-cni" or "kubectl-twill". The agent has the race
// detector if the test has, except under emulation, which is slow enough.
func Binary(name string) string {
	if name == "twill" && raceEnabled() && !vm.Inside() {
		name = "twill-race"
	}
	return filepath.Join(os.Getenv(binVar), name)
}

// HasFlannel reports whether PEER_DIR names a directory with upstream's
// flanneld and CNI plugins.
func HasFlannel() bool { return os.Getenv("PEER_DIR") != "" }

// NeedFlannel skips the test unless HasFlannel.
func NeedFlannel(t testing.TB) {
	t.Helper()
	if !HasFlannel() {
		t.Skip("PEER_DIR does not name a directory with Flannel's binaries")
	}
}

// PeerBinary returns the path of one of upstream's binaries.
func PeerBinary(name string) string { return filepath.Join(os.Getenv("PEER_DIR"), name) }

// ReleasedBinary returns the path of one of the last release's binaries.
func ReleasedBinary(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(os.Getenv("TWILL_RELEASE_BIN"), name)
	if _, err := os.Stat(path); err != nil || !filepath.IsAbs(path) {
		sandbox.Missing(t, "the last release's binaries; run `make test`")
	}
	return path
}

// buildBinaries serves a bare `go test`. A binary that doesn't build fails
// only the tests that run it.
func buildBinaries() {
	if os.Getenv(binVar) != "" {
		return
	}
	if err := buildIntoCache(); err != nil {
		fmt.Fprintln(os.Stderr, "build twill for the lab:", err)
		os.Exit(1)
	}
}

func buildIntoCache() error {
	goMod, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return fmt.Errorf("find the module: %w", err)
	}
	root := filepath.Dir(strings.TrimSpace(string(goMod)))
	dir := filepath.Join(root, ".cache/lab")
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	lock, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return fmt.Errorf("lock %s: %w", dir, err)
	}

	build := func(name, pkg string, race bool) {
		cmd := exec.Command("go", "build", fmt.Sprint("-race=", race), "-o", filepath.Join(dir, name), pkg)
		cmd.Dir, cmd.Stderr = root, os.Stderr
		if !race {
			cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
		}
		if cmd.Run() != nil {
			_ = os.Remove(filepath.Join(dir, name)) // No test may pass on an older build.
		}
	}
	if raceEnabled() {
		build("twill-race", "./cmd/agent", true)
	}
	build("twill", "./cmd/agent", false)
	build("kubectl-twill", "./cmd/kubectl-twill", false)
	build("twill-cni", "./cmd/cni", false)
	return os.Setenv(binVar, dir)
}

func raceEnabled() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
