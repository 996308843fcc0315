//go:build e2e

// Package e2e runs twill as its users do: from the image and the manifest that
// `make image` wrote, under a real kubelet, runtime and kube-proxy. Run it with
// `make e2e`.
package e2e

import (
	"flag"
	"os"
	"os/exec"
	"strings"
	"testing"

	"twill/internal/lab/sandbox"
)

var (
	dist          = flag.String("dist", "../../dist", "the `folder` that holds the manifest and the image")
	kubeconfig    = flag.String("cluster", "", "the `kubeconfig` of a cluster to install twill on, in place of virtual machines")
	rebootCommand = flag.String("reboot", "", "with -cluster, the `command` that restarts the node named after it")
)

func TestMain(m *testing.M) {
	flag.Parse()
	if *kubeconfig == "" {
		sandbox.Enter()
	}
	os.Exit(m.Run())
}

// newCluster returns the cluster under test. It has no pod network yet.
func newCluster(t *testing.T) *cluster {
	t.Helper()
	if *kubeconfig == "" {
		return startMachines(t, setup{})
	}
	c := &cluster{kubeconfig: *kubeconfig}
	if command := strings.Fields(*rebootCommand); len(command) > 0 {
		c.reboot = func(t *testing.T, node string) { run(t, command[0], append(command[1:], node)...) }
	}
	return c
}

func run(t *testing.T, program string, args ...string) {
	t.Helper()
	cmd := exec.Command(program, args...)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
