// Package migrate_test takes clusters from Flannel to twill and back. The API
// server, the kernel and twill are real. The tests play the kubelet and the
// DaemonSet's controller, and Flannel too unless PEER_DIR names its binaries.
package migrate_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"text/template"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

func TestMain(m *testing.M) { lab.Main(m) }

const (
	namespace  = "kube-flannel"
	daemonSet  = "kube-flannel-ds"
	twillImage = "localhost/twill:v0.1.0"
)

// A setup says how Flannel was installed.
type setup struct {
	lab.Options
	// chart has the chart's selector, and its flags in the command.
	chart bool
	// upstream runs Flannel's own binaries.
	upstream bool
	// none is a cluster with no pod network's DaemonSet.
	none bool
	// released has the last release of twill, from its manifest, in place of Flannel.
	released bool
}

// A cluster is a lab whose agents are run from its DaemonSet.
type cluster struct {
	*lab.Cluster
	*testing.T
	setup    setup
	kubelets []*kubelet
	lastTurn time.Time
}

// newCluster installs Flannel, on no node yet. The tests take turns, so that
// they all borrow one API server.
func newCluster(t *testing.T, s setup) *cluster {
	t.Helper()
	if s.upstream {
		lab.NeedFlannel(t)
	}
	c := &cluster{Cluster: lab.New(t, s.Options), T: t, setup: s}
	t.Cleanup(func() {
		for _, k := range c.kubelets {
			if t.Failed() {
				t.Logf("the agent on %s: %+v", k, k.agent)
			}
		}
	})
	c.removeTheLabsManifest()
	if s.none {
		return c
	}
	if s.released {
		c.kubectl("apply", "--validate=false", "--filename=testdata/released.yaml")
		return c
	}
	var manifest strings.Builder
	c.must(template.Must(template.ParseFiles("testdata/flannel.yaml")).Execute(&manifest, struct {
		NetConf string
		Chart   bool
	}{c.NetConf(), s.chart}))
	c.apply([]byte(manifest.String()))
	return c
}

func (c *cluster) removeTheLabsManifest() {
	ctx, admission, configMaps := c.Context(), c.Kube.AdmissionregistrationV1(), c.Kube.CoreV1().ConfigMaps(namespace)
	c.must(errors.Join(
		c.Kube.AppsV1().DaemonSets(namespace).Delete(ctx, daemonSet, atOnce),
		c.Kube.RbacV1().ClusterRoles().Delete(ctx, "twill", atOnce),
		c.Kube.RbacV1().ClusterRoleBindings().Delete(ctx, "twill", atOnce),
		configMaps.Delete(ctx, "twill-default-files", atOnce),
		configMaps.Delete(ctx, "twill-default-modes", atOnce),
		admission.ValidatingAdmissionPolicyBindings().DeleteCollection(ctx, atOnce, metav1.ListOptions{}),
		admission.ValidatingAdmissionPolicies().DeleteCollection(ctx, atOnce, metav1.ListOptions{}),
	))
}

func (c *cluster) must(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *cluster) kubectl(args ...string) string {
	c.Helper()
	return c.Outside.Run(sandbox.Tool(c.T, "kubectl"), append([]string{"--kubeconfig=" + c.API.Kubeconfig, "--cache-dir=/run/kubectl"}, args...)...)
}

func (c *cluster) apply(manifest []byte, flags ...string) {
	c.Helper()
	if refusal := c.tryApply(manifest, flags...); refusal != "" {
		c.Fatal(refusal)
	}
}

func (c *cluster) daemonSet() *appsv1.DaemonSet {
	c.Helper()
	found, err := c.Kube.AppsV1().DaemonSets(namespace).Get(c.Context(), daemonSet, metav1.GetOptions{})
	c.must(err)
	return found
}

func (c *cluster) launch(args ...string) *lab.Process {
	command := c.Outside.Process(lab.Binary("twill"), append(args, "--kubeconfig="+c.API.Kubeconfig)...)
	command.Launch()
	return command
}

// twill runs a command of twill's from outside the cluster, which works meanwhile.
func (c *cluster) twill(args ...string) (output string, succeeded bool) {
	c.Helper()
	command := c.launch(args...)
	// Each node that moves on gets a patience of its own.
	for command.Running() {
		before := command.Log()
		c.until(func() error {
			if command.Running() && command.Log() == before {
				return fmt.Errorf("twill %s is stuck:\n%s", args[0], before)
			}
			return nil
		})
	}
	return command.Log(), command.Wait() == 0
}

// succeeds and fails run twill, and check what it printed.
func (c *cluster) succeeds(command string, want ...string) string {
	c.Helper()
	return c.expect(true, command, want)
}

func (c *cluster) fails(command string, want ...string) string {
	c.Helper()
	return c.expect(false, command, want)
}

func (c *cluster) expect(success bool, command string, want []string) string {
	c.Helper()
	output, succeeded := c.twill(strings.Fields(command)...)
	c.Logf("$ twill %s\n%s", command, output)
	if succeeded != success {
		c.Fatalf("twill %s: success is %t", command, succeeded)
	}
	c.printed(command, output, want)
	return output
}

func (c *cluster) printed(command, output string, want []string) {
	c.Helper()
	for _, text := range want {
		if !strings.Contains(output, text) {
			c.Fatalf("twill %s did not print %q", command, text)
		}
	}
}

// until keeps the cluster working until check passes.
func (c *cluster) until(check func() error) {
	c.Helper()
	lab.Eventually(c.T, func() error {
		// Each turn costs several requests, which would be most of the tests' CPU time.
		time.Sleep(time.Until(c.lastTurn.Add(30 * time.Millisecond)))
		c.reconcile()
		c.lastTurn = time.Now()
		return check()
	})
}

// settle waits until every node has a ready agent.
func (c *cluster) settle() {
	c.Helper()
	c.until(func() error {
		for _, k := range c.kubelets {
			if k.agent == nil || !k.agent.ready {
				return fmt.Errorf("%s has no ready agent", k)
			}
		}
		return nil
	})
}
