//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"

	"twill/internal/lab"
)

// twill runs a command of twill's against the cluster. `make image` built it.
func (c *cluster) twill(t *testing.T, args ...string) string {
	t.Helper()
	return c.startTwill(t, args...)()
}

// startTwill is twill, and leaves the command running.
func (c *cluster) startTwill(t *testing.T, args ...string) (wait func() string) {
	t.Helper()
	var out strings.Builder
	command := exec.CommandContext(t.Context(), "../../bin/linux-amd64/twill", append(args, "--kubeconfig", c.kubeconfig, "--timeout", patience.String())...)
	command.Stdout = io.MultiWriter(&out, t.Output())
	command.Stderr = command.Stdout
	t.Log(command)
	must(t, command.Start())
	t.Cleanup(func() { _ = command.Wait() }) // In case the test fails first.
	return func() string {
		must(t, command.Wait())
		return out.String()
	}
}

// TestInstallCommand takes over from k3s. With Flannel's binaries, the nodes run them
// from k3s's folders, and restart without them under a ping. Otherwise they begin as
// after that restart, with Flannel's annotations and no conflist.
func TestInstallCommand(t *testing.T) {
	if *kubeconfig != "" {
		t.Skip("it needs machines of its own")
	}
	c := startMachines(t, setup{k3sFlannel: lab.PeerBinary("")})
	c.explainFailure(t)
	c.kubectl(t, "delete", "--namespace=kube-system", "configmap/kubeadm-config")
	c.kubectl(t, "label", "node", "node1", "node-role.kubernetes.io/control-plane=true")
	c.kubectl(t, "annotate", "node", "node1", `k3s.io/node-args=["server"]`)
	c.kubectl(t, "wait", "nodes", "--all", "--for=jsonpath={.spec.podCIDR}", "--timeout="+patience.String())

	var out string
	install := []string{"install", "--cluster", "--distribution=k3s", "--image", imageName(t)}
	if lab.HasFlannel() {
		c.kubectl(t, "wait", "nodes", "--all", "--for=condition=Ready", "--timeout="+patience.String())
		c.startProbes(t)
		podToPod(t, c)
		a, b := c.pair(t)
		a.pingThrough(t, b, func() {
			wait := c.startTwill(t, install...)
			restartK3s(t, c, a)
			restartK3s(t, c, b)
			out = wait()
		})
		c.kubectl(t, "wait", "pods", "--all", "--namespace", probeNamespace, "--for=condition=Ready", "--timeout="+patience.String())
		if nowA, nowB := c.pair(t); nowA != a || nowB != b {
			t.Fatalf("the probes were %v and %v, and are %v and %v", a, b, nowA, nowB)
		}
		throughHostPort(t, c)
		egress(t, c)
	} else {
		c.kubectl(t, "annotate", "nodes", "--all", "flannel.alpha.coreos.com/backend-type=host-gw")
		out = c.twill(t, install...)
		c.startProbes(t)
	}
	if !strings.Contains(out, "[2/2]") || !strings.Contains(out, "exchanges data") {
		t.Error("it did not take over both nodes, and test their traffic")
	}
	// The kubelet lets kube-flannel-cfg override the default, which is vxlan.
	if status := c.kubectl(t, "exec", "--namespace", agentNamespace, agentDaemonSet, "--", "twill", "status"); !strings.Contains(status, "host-gw") {
		t.Errorf("the agent does not run k3s's backend:\n%s", status)
	}
	t.Run("pods follow the MTU", func(t *testing.T) { podsFollowTheMTU(t, c) })
}

// restartK3s restarts the runtime and the kubelet of a probe's node, once twill waits for that.
func restartK3s(t *testing.T, c *cluster, p probe) {
	await := func(state string) {
		eventually(t, func() error {
			if got, err := c.try("get", "node", p.node, "--output=jsonpath={.metadata.labels.twill/k3s-takeover}"); err != nil || got != state {
				return errors.Join(fmt.Errorf("the takeover of %s is %q, want %q", p.node, got, state), err)
			}
			return nil
		})
	}
	await("waiting")
	for _, agent := range c.agents(t) {
		if agent.Spec.NodeName == p.node {
			t.Fatalf("twill started beside k3s's Flannel on %s", p.node)
		}
	}
	signal(t, p.nodeAddr, k3sPort)
	await("")
}

// podsFollowTheMTU shows that the container's limits let the agent enter a pod.
func podsFollowTheMTU(t *testing.T, c *cluster) {
	for _, agent := range c.agents(t) {
		c.kubectl(t, "exec", "--namespace", agentNamespace, agent.Name, "--", "busybox", "ip", "link", "set", "eth0", "mtu", "1400")
	}
	for _, p := range c.probes(t) {
		eventually(t, func() error {
			if mtu, err := c.try(p.exec("cat", "/sys/class/net/eth0/mtu")...); mtu != "1400" {
				return errors.Join(fmt.Errorf("the pod on %s has the MTU %s", p.node, mtu), err)
			}
			return nil
		})
	}
}
