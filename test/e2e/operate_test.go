//go:build e2e

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// kubectlPlugin shows that the cluster's commands reach the image's agents through a real kubelet.
func kubectlPlugin(t *testing.T, c *cluster) {
	bin, err := filepath.Abs("../../bin")
	must(t, err)
	says := func(command string, words ...string) {
		t.Helper()
		// kubectl takes no flag before a plugin's name.
		cmd := c.command(t.Context())
		cmd.Args = append([]string{"kubectl", "twill", "--kubeconfig", c.kubeconfig, "--timeout", patience.String()}, strings.Fields(command)...)
		cmd.Env = append(os.Environ(), "PATH="+bin)
		output, err := cmd.CombinedOutput()
		for _, word := range words {
			if err != nil || !strings.Contains(string(output), word) {
				t.Fatalf("kubectl twill %s: want %q, got %v:\n%s", command, word, err, output)
			}
		}
	}
	a, b := c.pair(t)
	says("status", "0 not ready, 0 with no answer")
	says(fmt.Sprint("doctor --namespace ", probeNamespace, " ", a.name, " ", b.name, " ", podPort), a.node, b.node, "answers")
	eventually(t, func() error { return a.reach(b) })
	// This one streams, and holds the command's input open.
	says("connections --for 2s --namespace "+probeNamespace, probeNamespace+"/"+b.name, "DaemonSet/probe")
}
