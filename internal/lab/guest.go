package lab

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

// An emulated API server takes minutes to start, so a guest borrows its host's
// over a link of their own.
const (
	hostAddr, guestAddr = "192.168.49.1", "192.168.49.2"
	tokenVar, certVar   = "TWILL_HOST_TOKEN", "TWILL_HOST_CERT"
)

// Rerun is vm.Rerun for a test that makes Kubernetes clusters, one at a time.
// In the guest, their API and Etcd have no Process.
func Rerun(t *testing.T, kernel vm.Kernel) bool {
	t.Helper()
	if vm.Inside() {
		return false
	}
	plane := borrowControlPlane(t)
	plane.ns.Sh("ip tuntap add guest mode tap; ip addr add %s/24 dev guest; ip link set guest up", hostAddr)
	t.Cleanup(func() { plane.ns.Sh("ip link del guest") })
	cert, err := os.ReadFile(plane.certFile)
	must(t, err)
	return vm.RerunWith(t, vm.Options{
		Kernel: kernel, Namespace: plane.ns, Taps: []string{"guest"},
		Env: []string{tokenVar + "=" + plane.admin.BearerToken, certVar + "=" + string(cert)},
	})
}

// RerunFor is Rerun only if this kernel lacks one of these kinds of link.
func RerunFor(t *testing.T, kinds ...string) bool {
	t.Helper()
	return !vm.Inside() && vm.Lacks(t, kinds...) && Rerun(t, vm.Linux61)
}

var tookHostsControlPlane atomic.Bool

// hostsControlPlane returns what Rerun lent to this guest, to its first caller.
func hostsControlPlane(t T) *controlPlane {
	t.Helper()
	if os.Getenv(tokenVar) == "" || tookHostsControlPlane.Swap(true) {
		return nil
	}
	p := &controlPlane{ns: sandbox.NewNet(t), certFile: filepath.Join(tempDir(t), "tls.crt")}
	vm.TakeNIC("eth0", p.ns)
	p.ns.Sh("ip addr add %s/24 dev eth0; ip link set eth0 up", guestAddr)
	p.dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		return dialerIn(p.ns)(ctx, network, strings.Replace(address, "127.0.0.1", hostAddr, 1))
	}
	must(t, os.WriteFile(p.certFile, []byte(os.Getenv(certVar)), 0o600))
	p.connect(t, os.Getenv(tokenVar))
	p.etcd = &Etcd{Client: etcdClient(t, p.dial)}
	return p
}
