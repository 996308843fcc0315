package sandbox_test

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"twill/internal/lab/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestSandboxIsSealed(t *testing.T) {
	if pid := os.Getpid(); pid != 1 {
		t.Errorf("PID %d, want 1", pid)
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		t.Fatal(err)
	}
	// Tunnel modules give every namespace a device of their own, which is down.
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 && i.Flags&net.FlagLoopback == 0 {
			t.Errorf("%s could lead out of the sandbox", i.Name)
		}
	}
}

func TestHostsHaveTheirOwnState(t *testing.T) {
	a, b := sandbox.NewHost(t), sandbox.NewHost(t)
	for _, path := range []string{"/run/mine", "/var/lib/mine", "/etc/mine", "/etc/cni/net.d/mine", "/opt/cni/bin/mine"} {
		a.WriteFile(path, "a")
		if got := a.Run("cat", path); got != "a" {
			t.Errorf("%s holds %q", path, got)
		}
		if _, err := b.ReadFile(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("another host sees %s: %v", path, err)
		}
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the sandbox sees %s: %v", path, err)
		}
	}
	a.Sh("ip link add br7 type bridge; test -e /sys/class/net/br7")
	b.Sh("test ! -e /sys/class/net/br7")
}

func TestHostsShareTempFilesAndLaterNamespaces(t *testing.T) {
	host := sandbox.NewHost(t)
	file := filepath.Join(t.TempDir(), "shared")
	host.WriteFile(file, "x")
	if _, err := os.Stat(file); err != nil {
		t.Error(err)
	}

	pod := sandbox.NewNet(t)
	pod.Sh("ip link add br7 type bridge")
	host.Run("nsenter", "--net="+pod.Path(), "ip", "link", "show", "br7")
	pod.Close()
	host.Sh("test ! -e %s", pod.Path())
}

func TestIsolateMovesTheTest(t *testing.T) {
	ns := sandbox.Isolate(t)
	ns.Sh("ip link add br7 type bridge")
	if _, err := net.InterfaceByName("br7"); err != nil {
		t.Error(err)
	}
	if _, err := ns.Netlink().LinkByName("br7"); err != nil {
		t.Error(err)
	}
}

func TestExecReportsOutputOfAFailure(t *testing.T) {
	_, err := sandbox.NewNet(t).Exec("ip", "link", "show", "absent0")
	if err == nil || !strings.Contains(err.Error(), "does not exist") {
		t.Errorf("got %v", err)
	}
}
