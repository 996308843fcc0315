//go:build e2e

package e2e

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	agentNamespace = "kube-flannel"
	agentDaemonSet = "daemonset/kube-flannel-ds"

	// patience bounds every wait. Emulated nodes on a busy machine need minutes.
	patience = 8 * time.Minute
)

// A cluster is all that the suite knows of its provider.
type cluster struct {
	kubeconfig string
	// reboot restarts a node, and need not wait for it. It may be nil.
	reboot func(t *testing.T, node string)
	// knownNodes says that they have AppArmor, and all that the fast path needs.
	knownNodes bool
}

func (c *cluster) command(ctx context.Context, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "kubectl", append([]string{"--kubeconfig", c.kubeconfig}, args...)...)
}

// try runs kubectl and returns its standard output.
func (c *cluster) try(args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var stderr bytes.Buffer
	cmd := c.command(ctx, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("kubectl %s: %w\n%s%s", strings.Join(args, " "), err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), err
}

// kubectl is try, and fails the test on an error.
func (c *cluster) kubectl(t *testing.T, args ...string) string {
	t.Helper()
	out, err := c.try(args...)
	must(t, err)
	return out
}

// list returns the items that `kubectl get` finds.
func list[T any](t *testing.T, c *cluster, args ...string) []T {
	t.Helper()
	var found struct{ Items []T }
	must(t, json.Unmarshal([]byte(c.kubectl(t, append([]string{"get", "--output=json"}, args...)...)), &found))
	return found.Items
}

func (c *cluster) agents(t *testing.T) []corev1.Pod {
	t.Helper()
	return list[corev1.Pod](t, c, "pods", "--namespace", agentNamespace, "--selector=app=flannel")
}

// install applies twill's manifest and waits for every node to turn ready.
func (c *cluster) install(t *testing.T) {
	t.Helper()
	c.kubectl(t, "apply", "--filename", filepath.Join(*dist, "kube-flannel.yml"))
	c.awaitAgents(t)
	c.kubectl(t, "wait", "nodes", "--all", "--for=condition=Ready", "--timeout="+patience.String())
}

func (c *cluster) awaitAgents(t *testing.T) {
	t.Helper()
	c.kubectl(t, "rollout", "status", "--namespace", agentNamespace, agentDaemonSet)
}

// explainFailure has a test that fails end with the state of the cluster.
func (c *cluster) explainFailure(t *testing.T) {
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		for _, query := range []string{
			"get nodes,pods --all-namespaces --output=wide",
			"get events --all-namespaces --field-selector=type=Warning",
			"logs --namespace=" + agentNamespace + " --selector=app=flannel --all-containers --prefix --tail=50",
		} {
			out, err := c.try(append(strings.Fields(query), "--request-timeout=30s")...)
			if err != nil {
				out = err.Error()
			}
			t.Logf("kubectl %s\n%s", query, out)
		}
	})
}

// eventually fails the test unless check passes within patience.
func eventually(t *testing.T, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("after %s: %v", patience, err)
		}
		time.Sleep(time.Second)
	}
}

func isReady(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}
