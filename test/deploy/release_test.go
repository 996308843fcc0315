package deploy

import (
	"maps"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

const flannelChart = "testdata/flannel"

// A release is one that helm manages on a real API server.
type release struct {
	t *testing.T
	c *lab.Cluster
}

func (r release) helm(args ...string) string {
	r.t.Helper()
	return r.c.Outside.Run(sandbox.Tool(r.t, "helm"), append(args, "--kubeconfig", r.c.API.Kubeconfig, "--namespace", namespace)...)
}

func (r release) install(chart string, flags ...string) {
	r.t.Helper()
	r.helm(append([]string{"install", "flannel", chart, "--create-namespace"}, flags...)...)
	r.t.Cleanup(func() { r.helm("uninstall", "flannel") })
}

func (r release) upgrade(flags ...string) string {
	r.t.Helper()
	return r.helm(append([]string{"upgrade", "flannel", chart}, flags...)...)
}

func (r release) daemonSet() *appsv1.DaemonSet {
	r.t.Helper()
	daemonSet, err := r.c.Kube.AppsV1().DaemonSets(namespace).Get(r.t.Context(), "kube-flannel-ds", metav1.GetOptions{})
	must(r.t, err)
	return daemonSet
}

// expect checks that twill alone runs, in these modes and with this configuration.
func (r release) expect(policy, filter, netConf string) {
	r.t.Helper()
	pod := r.daemonSet().Spec.Template.Spec
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		if !strings.Contains(container.Image, "/twill:") {
			r.t.Errorf("%s runs %s", container.Name, container.Image)
		}
	}
	for name, want := range map[string]string{"FLANNELD_NETWORK_POLICY": policy, "FLANNELD_TUNNEL_FILTER": filter} {
		if got := variable(pod.Containers[0], name); got != want {
			r.t.Errorf("%s is %q, want %q", name, got, want)
		}
	}
	config, err := r.c.Kube.CoreV1().ConfigMaps(namespace).Get(r.t.Context(), "kube-flannel-cfg", metav1.GetOptions{})
	must(r.t, err)
	if got, want := canonical(r.t, config.Data["net-conf.json"]), canonical(r.t, netConf); got != want {
		r.t.Errorf("net-conf.json is %s, want %s", got, want)
	}
}

func (r release) expectSelector(want map[string]string) {
	r.t.Helper()
	if got := r.daemonSet().Spec.Selector.MatchLabels; !maps.Equal(got, want) {
		r.t.Errorf("the selector is %v, want %v", got, want)
	}
}

func TestReleases(t *testing.T) {
	t.Parallel()
	const flannelsDefault = `{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}`
	// A server of its own has no manifest applied.
	c := lab.New(t, lab.Options{APIServerFlags: []string{}})
	run := func(name string, test func(*testing.T, release)) {
		t.Run(name, func(t *testing.T) { test(t, release{t, c}) })
	}

	run("a fresh install enforces", func(_ *testing.T, r release) {
		r.install(chart)
		r.upgrade()
		r.expect("enforce", "enforce", `{"Backend": {"Type": "vxlan"}}`)
	})

	run("an upgrade from Flannel audits until it is told to enforce", func(t *testing.T, r release) {
		r.install(flannelChart)
		if notes := r.upgrade(); !strings.Contains(notes, "--set twill.networkPolicy=enforce") {
			t.Errorf("helm does not say how to enforce:\n%s", notes)
		}
		r.expectSelector(map[string]string{"app": "flannel"})
		r.upgrade()
		r.expect("audit", "audit", flannelsDefault)
		r.upgrade("--set=twill.networkPolicy=enforce")
		r.expect("enforce", "audit", flannelsDefault)

		r.helm("rollback", "flannel", "1")
		if agent := r.daemonSet().Spec.Template.Spec.Containers[0]; strings.Contains(agent.Image, "twill") {
			t.Errorf("the rollback left %s", agent.Image)
		}
	})

	run("reused values keep their meaning", func(t *testing.T, r release) {
		r.install(flannelChart, "--set=podCidr=10.8.0.0/14,flannel.backend=wireguard,selector.k8s-app=flannel")
		r.upgrade("--reuse-values")
		r.expect("audit", "audit", `{"Network": "10.8.0.0/14", "Backend": {"Type": "wireguard"}}`)
		r.expectSelector(map[string]string{"app": "flannel", "k8s-app": "flannel"})
		if pod := r.daemonSet().Spec.Template.Spec; pod.Containers[0].ReadinessProbe == nil || len(pod.Tolerations) == 0 {
			t.Error("values that say nothing of them left the agent without its probe or its tolerations")
		}
	})

	run("an upgrade from Flannel's WireGuard first closes the default route on each node", func(t *testing.T, r release) {
		r.install(flannelChart, "--set=flannel.backend=wireguard")
		_, err := c.Kube.CoreV1().ServiceAccounts(namespace).Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "default"}}, metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			must(t, err)
		}
		agent := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "kube-flannel-ds-"}, Spec: r.daemonSet().Spec.Template.Spec}
		agent.Spec.NodeName = "node1"
		pods := c.Kube.CoreV1().Pods(namespace)
		agent, err = pods.Create(t.Context(), agent, metav1.CreateOptions{})
		must(t, err)
		defer func() { must(t, pods.Delete(t.Context(), agent.Name, *metav1.NewDeleteOptions(0))) }()
		_, hooks, _ := strings.Cut(r.upgrade("--dry-run=server"), "HOOKS:")
		hooks, _, _ = strings.Cut(hooks, "MANIFEST:")
		hook := find[corev1.Pod](t, hooks, "Pod")
		if args := hook.Spec.Containers[0].Args; hook.Spec.NodeName != "node1" || !slices.Equal(args, []string{"block-clear-traffic", "10.244.0.0/16"}) {
			t.Errorf("the hook runs %q on %q", args, hook.Spec.NodeName)
		}

		// The hook's command, with only its capabilities, on a node that has a default route.
		container, node := hook.Spec.Containers[0], c.Underlay.AddHost("node1")
		node.Sh("ip route get 10.244.2.2")
		capabilities := "-all"
		for _, capability := range container.SecurityContext.Capabilities.Add {
			capabilities += ",+" + strings.ToLower(string(capability))
		}
		node.Run("setpriv", slices.Concat([]string{"--no-new-privs", "--bounding-set=" + capabilities, lab.Binary(container.Command[0])}, container.Args)...)
		if route, err := node.Exec("ip", "route", "get", "10.244.2.2"); err == nil {
			t.Errorf("after the hook, pods' traffic still has the route %s", route)
		}
	})

	run("encryption is turned on, and off only when allowed", func(t *testing.T, r release) {
		const allow = "FLANNELD_ALLOW_BACKEND_CHANGE"
		r.install(chart, "--set=flannel.backend=udp")
		r.upgrade("--reuse-values", "--set=twill.encrypt=true")
		r.expect("enforce", "enforce", `{"Backend": {"Type": "wireguard"}}`)
		if variable(r.daemonSet().Spec.Template.Spec.Containers[0], allow) != "" {
			t.Error("the agent may leave WireGuard")
		}
		r.upgrade("--reuse-values", "--set=twill.encrypt=false,twill.allowBackendChange=true")
		if got := variable(r.daemonSet().Spec.Template.Spec.Containers[0], allow); got != "true" {
			t.Errorf("%s is %q", allow, got)
		}
	})

	run("policy stays enforced where Flannel's add-on ran", func(t *testing.T, r release) {
		r.install(flannelChart, "--set=netpol.enabled=true")
		// A pod can still reach its node, until the operator says otherwise.
		for _, step := range []struct{ flag, want string }{
			{"--reset-values", "true"}, {"--reset-values", "true"}, {"--set=twill.podToNode=filter", ""}, {"--reset-values", ""},
		} {
			r.upgrade(step.flag)
			r.expect("enforce", "audit", flannelsDefault)
			if got := variable(r.daemonSet().Spec.Template.Spec.Containers[0], "FLANNELD_ALLOW_POD_TO_NODE"); got != step.want {
				t.Errorf("after %s, FLANNELD_ALLOW_POD_TO_NODE is %q, want %q", step.flag, got, step.want)
			}
		}
	})

	run("the admission policy follows the annotation prefix", func(t *testing.T, r release) {
		r.install(chart, "--set=flannel.args={--kube-subnet-mgr,-kube-annotation-prefix,example.com/net}")
		_, err := c.Kube.CoreV1().Nodes().Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "own"}}, metav1.CreateOptions{})
		must(t, err)
		agent := asAgent(t, c, "own")
		lab.Eventually(t, func() error {
			return refused(patchStatus(t, agent, "own", annotate("flannel.alpha.coreos.com/public-ip", `"192.0.2.1"`)), "under example.com/net-")
		})
		must(t, patchStatus(t, agent, "own", annotate("example.com/net-public-ip", `"192.0.2.1"`)))
	})
}
