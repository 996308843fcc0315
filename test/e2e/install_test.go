//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"
)

// twill runs a command of twill's against the cluster. `make image` built it.
func (c *cluster) twill(t *testing.T, args ...string) string {
	t.Helper()
	command := exec.Command("../../bin/linux-amd64/twill", append(args, "--kubeconfig", c.kubeconfig, "--timeout", patience.String())...)
	out, err := command.CombinedOutput()
	t.Logf("%s\n%s", command, out)
	must(t, err)
	return string(out)
}

// TestInstallCommand runs `twill install --cluster` on nodes that look like those
// of k3s after a restart without its Flannel: they have its annotations and no conflist.
func TestInstallCommand(t *testing.T) {
	if *kubeconfig != "" {
		t.Skip("it needs machines of its own")
	}
	c := startMachines(t)
	c.explainFailure(t)
	c.kubectl(t, "delete", "--namespace=kube-system", "configmap/kubeadm-config")
	c.kubectl(t, "label", "node", "node1", "node-role.kubernetes.io/control-plane=true")
	c.kubectl(t, "annotate", "node", "node1", `k3s.io/node-args=["server"]`)
	c.kubectl(t, "annotate", "nodes", "--all", "flannel.alpha.coreos.com/backend-type=host-gw")
	c.kubectl(t, "wait", "nodes", "--all", "--for=jsonpath={.spec.podCIDR}", "--timeout="+patience.String())

	out := c.twill(t, "install", "--cluster", "--distribution=k3s", "--image", imageName(t))
	if !strings.Contains(out, "[2/2]") || !strings.Contains(out, "exchanges data") {
		t.Error("it did not take over both nodes, and test their traffic")
	}
	// The kubelet lets kube-flannel-cfg override the default, which is vxlan.
	if status := c.kubectl(t, "exec", "--namespace", agentNamespace, agentDaemonSet, "--", "twill", "status"); !strings.Contains(status, "host-gw") {
		t.Errorf("the agent does not run k3s's backend:\n%s", status)
	}
	t.Run("pods follow the MTU", func(t *testing.T) { podsFollowTheMTU(t, c) })
}

// podsFollowTheMTU shows that the container's limits let the agent enter a pod that started after it.
func podsFollowTheMTU(t *testing.T, c *cluster) {
	c.startProbes(t)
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
