package migrate_test

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"twill/internal/lab"
)

const (
	referenceDir = "/usr/lib/cni"
	// lastWords stands for a container's termination log.
	lastWords = "/run/termination-log"
)

var (
	atOnce = metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}
)

// A kubelet runs the pods of the DaemonSet's namespace on one node.
type kubelet struct {
	*lab.Node
	c     *cluster
	agent *agent
	// starts counts the agents that it has started.
	starts int
	// lacksImage keeps twill's image from being pulled.
	lacksImage bool
	// crashes keeps twill's agent from starting, and crashed says that its pod shows it.
	crashes, crashed bool
	// refused keeps the controller from making a pod for the node, as a webhook may.
	refused bool
}

// An agent is a running pod of the DaemonSet.
type agent struct {
	pod   string
	ready bool
	// probed is the outcome of the latest probe.
	probed error
	// process is nil where the test plays Flannel, which has then routed to so many nodes.
	process *lab.Process
	routed  int
}

func (a *agent) String() string {
	return fmt.Sprintf("pod %s, ready %t, probe: %v", a.pod, a.ready, a.probed)
}

// addNodes adds nodes that have the reference plugins, and waits for their agents.
func (c *cluster) addNodes(count int) []*kubelet {
	c.Helper()
	defer c.settle()
	return c.addBareNodes(count)
}

func (c *cluster) addBareNodes(count int) []*kubelet {
	c.Helper()
	plugins := referenceDir
	if c.setup.upstream {
		plugins = lab.PeerBinary("")
	}
	for _, node := range c.AddNodes(count, lab.NodeOptions{Stopped: true}) {
		// The lab's own idea of the node's software goes.
		c.must(c.Kube.CoreV1().Pods(namespace).DeleteCollection(c.Context(), atOnce, metav1.ListOptions{FieldSelector: "spec.nodeName=" + node.Name}))
		node.Sh(`rm /opt/cni/bin/* /etc/cni/net.d/*; for name in bridge host-local portmap; do test -x %[1]s/$name; ln -s %[1]s/$name /opt/cni/bin; done
			iptables -P FORWARD DROP; ip6tables -P FORWARD DROP`, plugins)
		node.Sysctl("net/ipv4/ip_forward", "1")
		node.Sysctl("net/ipv6/conf/all/forwarding", "1")
		node.Patch(`{"metadata": {"labels": {"kubernetes.io/os": "linux"}}}`)
		c.kubelets = append(c.kubelets, &kubelet{Node: node, c: c})
	}
	return c.kubelets[len(c.kubelets)-count:]
}

// reconcile takes one turn for the DaemonSet's controller and for each kubelet.
func (c *cluster) reconcile() {
	c.Helper()
	set, err := c.Kube.AppsV1().DaemonSets(namespace).Get(c.Context(), daemonSet, metav1.GetOptions{})
	if !apierrors.IsNotFound(err) {
		c.must(err)
	}
	pods, err := c.Kube.CoreV1().Pods(namespace).List(c.Context(), metav1.ListOptions{})
	c.must(err)
	desired := 0
	for _, k := range c.kubelets {
		present, wanted := false, set.UID != "" && k.fits(set.Spec.Template.Spec)
		if wanted {
			desired++
		}
		for _, pod := range pods.Items {
			if pod.Spec.NodeName != k.Name {
				continue
			}
			owned := metav1.IsControlledBy(&pod, set)
			present = present || owned
			switch {
			case pod.DeletionTimestamp != nil || owned && !wanted:
				k.end(&pod)
			case owned:
				k.runAgent(&pod)
			case pod.Status.Phase == corev1.PodPending && !pod.Spec.HostNetwork:
				k.runOnPodNetwork(&pod)
			case pod.Status.Phase == corev1.PodPending:
				k.runToEnd(&pod)
			}
		}
		if wanted && !present && !k.refused {
			pod := &corev1.Pod{ObjectMeta: set.Spec.Template.ObjectMeta, Spec: set.Spec.Template.Spec}
			pod.GenerateName, pod.Spec.NodeName = daemonSet+"-", k.Name
			pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(set, appsv1.SchemeGroupVersion.WithKind("DaemonSet"))}
			_, err := c.Kube.CoreV1().Pods(namespace).Create(c.Context(), pod, metav1.CreateOptions{})
			c.must(err)
		}
	}
	if set.UID != "" {
		c.observe(set, desired)
	}
}

// fits knows the node selector, and an affinity that keeps a pod from one label's values.
func (k *kubelet) fits(spec corev1.PodSpec) bool {
	has := labels.Set(k.Object().Labels)
	if spec.Affinity != nil {
		avoided := spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution.NodeSelectorTerms[0].MatchExpressions[0]
		if avoided.Operator == corev1.NodeSelectorOpNotIn && slices.Contains(avoided.Values, has[avoided.Key]) {
			return false
		}
	}
	return labels.SelectorFromSet(spec.NodeSelector).Matches(has)
}

// observe writes the DaemonSet's status. After a conflict, the next turn does.
func (c *cluster) observe(set *appsv1.DaemonSet, desired int) {
	status := appsv1.DaemonSetStatus{ObservedGeneration: set.Generation, DesiredNumberScheduled: int32(desired)}
	if status.ObservedGeneration == set.Status.ObservedGeneration && status.DesiredNumberScheduled == set.Status.DesiredNumberScheduled {
		return
	}
	set.Status = status
	if _, err := c.Kube.AppsV1().DaemonSets(namespace).UpdateStatus(c.Context(), set, metav1.UpdateOptions{}); !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		c.must(err)
	}
}

// restartAgents does what a rolling update would.
func (c *cluster) restartAgents() {
	c.Helper()
	for _, k := range c.kubelets {
		k.end(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: k.agent.pod}})
		c.settle()
	}
}

func (k *kubelet) end(pod *corev1.Pod) {
	if k.agent != nil && k.agent.pod == pod.Name {
		if k.agent.process != nil {
			k.agent.process.Stop()
		}
		k.agent = nil
	}
	// The API server itself removes a pod that had already ended.
	if err := k.c.Kube.CoreV1().Pods(namespace).Delete(k.c.Context(), pod.Name, atOnce); !apierrors.IsNotFound(err) {
		k.c.must(err)
	}
}

func (k *kubelet) setStatus(pod *corev1.Pod, status corev1.PodStatus) (done bool) {
	status.QOSClass = pod.Status.QOSClass
	pod.Status = status
	_, err := k.c.Kube.CoreV1().Pods(namespace).UpdateStatus(k.c.Context(), pod, metav1.UpdateOptions{})
	if !apierrors.IsConflict(err) && !apierrors.IsNotFound(err) {
		k.c.must(err)
	}
	return err == nil
}

func waiting(phase corev1.PodPhase, container corev1.Container, reason string) corev1.PodStatus {
	return corev1.PodStatus{Phase: phase, ContainerStatuses: []corev1.ContainerStatus{{
		Name: container.Name, State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason}},
	}}}
}

func (k *kubelet) runAgent(pod *corev1.Pod) {
	container := pod.Spec.Containers[0]
	twill := strings.Contains(container.Image, "twill")
	if twill && k.crashes {
		k.crashed = k.setStatus(pod, waiting(corev1.PodRunning, container, "CrashLoopBackOff"))
		return
	}
	if k.agent == nil {
		for _, init := range pod.Spec.InitContainers {
			if process := k.launch(pod, init); process.Wait() != 0 {
				k.c.Fatalf("%s failed on %s: %s", init.Name, k, process.Log())
			}
		}
		k.agent, k.starts = &agent{pod: pod.Name}, k.starts+1
		if twill || k.c.setup.upstream {
			k.agent.process = k.launch(pod, container)
		} else {
			k.playFlannel()
		}
	}
	if k.agent.process == nil {
		k.routeAsFlannel()
	} else if !k.agent.process.Running() {
		k.c.Fatalf("the agent on %s ended:\n%s", k, k.agent.process.Log())
	}
	if k.agent.ready {
		return
	}
	if k.agent.probed = k.probe(container); k.agent.probed == nil {
		k.agent.ready = k.setStatus(pod, corev1.PodStatus{
			Phase: corev1.PodRunning, Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
		})
	}
}

// probe passes at once without a probe, as with most releases of Flannel.
func (k *kubelet) probe(container corev1.Container) error {
	if container.ReadinessProbe == nil {
		return nil
	}
	get := container.ReadinessProbe.HTTPGet
	port := get.Port.IntVal
	for _, named := range container.Ports {
		if named.Name == get.Port.StrVal {
			port = cmp.Or(port, named.ContainerPort)
		}
	}
	_, err := k.Get(fmt.Sprintf("http://%s:%d%s", k.IP(lab.IPv4), port, get.Path))
	return err
}

func (k *kubelet) runToEnd(pod *corev1.Pod) {
	if k.lacksImage {
		k.setStatus(pod, waiting(corev1.PodPending, pod.Spec.Containers[0], "ImagePullBackOff"))
		return
	}
	k.WriteFile(lastWords, "")
	process, phase := k.launch(pod, pod.Spec.Containers[0]), corev1.PodSucceeded
	failed := process.Wait() != 0
	message, _ := k.ReadFile(lastWords)
	if failed {
		phase, message = corev1.PodFailed, process.Log()
	}
	k.setStatus(pod, corev1.PodStatus{Phase: phase, ContainerStatuses: []corev1.ContainerStatus{{
		Name: pod.Spec.Containers[0].Name, State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{Message: message}},
	}}})
}

// runOnPodNetwork runs one end of the test of traffic. The server has no arguments, and stays.
func (k *kubelet) runOnPodNetwork(pod *corev1.Pod) {
	container, sandbox := pod.Spec.Containers[0], k.NewPod(lab.PodOptions{Namespace: namespace})
	k.c.must(sandbox.Add())
	process := sandbox.Process(lab.Binary("twill"), slices.Concat(container.Command[1:], container.Args)...)
	process.Launch()
	status := corev1.PodStatus{Phase: corev1.PodRunning}
	for _, ip := range sandbox.IPs {
		status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: ip.String()})
	}
	if len(container.Args) > 0 {
		if status.Phase = corev1.PodSucceeded; process.Wait() != 0 {
			status.Phase, status.Message = corev1.PodFailed, process.Log()
		}
		sandbox.Remove()
	}
	k.setStatus(pod, status)
}

// launch starts a container: with its mounts and capabilities, over the node's own files.
func (k *kubelet) launch(pod *corev1.Pod, container corev1.Container) *lab.Process {
	// The lab's hosts share a root, so nothing is put directly under it.
	relocate := strings.NewReplacer("/host/", "/run/host/", "/dev/termination-log", lastWords).Replace
	var script strings.Builder
	for _, mount := range container.VolumeMounts {
		source, options := k.volume(pod, mount.Name), "bind"
		if mount.ReadOnly {
			options += ",ro"
		}
		fmt.Fprintf(&script, "[ -e %[1]s ] || %[4]s %[1]s; [ -e %[2]s ] || mkdir -p %[2]s; mount -o %[3]s %[1]s %[2]s\n",
			source, relocate(mount.MountPath), options, map[bool]string{true: "touch", false: "mkdir -p"}[strings.HasSuffix(source, ".lock")])
	}
	script.WriteString("exec ")
	if security := container.SecurityContext; security != nil && len(security.Capabilities.Drop) > 0 {
		script.WriteString("setpriv --bounding-set=-all")
		for _, capability := range security.Capabilities.Add {
			script.WriteString(",+" + strings.ToLower(string(capability)))
		}
	}
	process := k.Process("unshare", "--mount", "sh", "-ec", script.String()+` "$@"`, "sh")
	for _, word := range slices.Concat(container.Command, container.Args) {
		process.Args = append(process.Args, cmp.Or(k.fileInImage(container.Image, word), relocate(word)))
	}
	fields := map[string]string{"metadata.name": pod.Name, "metadata.namespace": pod.Namespace, "spec.nodeName": k.Name}
	process.Env = []string{"FLANNELD_KUBECONFIG_FILE=" + k.kubeconfigOf(pod)}
	for _, source := range container.EnvFrom {
		for name, value := range k.configMap(source.ConfigMapRef.Name, false) {
			process.Env = append(process.Env, name+"="+value)
		}
	}
	for _, variable := range container.Env {
		if variable.ValueFrom != nil {
			variable.Value = fields[variable.ValueFrom.FieldRef.FieldPath]
		}
		process.Env = append(process.Env, variable.Name+"="+relocate(variable.Value))
	}
	process.Launch()
	return process
}

// fileInImage returns where the test keeps one of an image's files, or "".
func (k *kubelet) fileInImage(image, path string) string {
	switch twill := strings.Contains(image, "twill"); {
	case twill && (path == "twill" || path == "/opt/bin/flanneld"):
		if strings.HasSuffix(image, ":released") {
			return lab.ReleasedBinary(k.c.T, "twill")
		}
		return lab.Binary("twill")
	case path == "/flannel" && !k.c.setup.upstream:
		return k.writeFlannelPlugin()
	case path == "/flannel" || path == "/opt/bin/flanneld":
		return lab.PeerBinary(filepath.Base(path))
	}
	return ""
}

func (k *kubelet) volume(pod *corev1.Pod, name string) (path string) {
	volume := pod.Spec.Volumes[slices.IndexFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == name })]
	if volume.HostPath != nil {
		return volume.HostPath.Path
	}
	files := map[string]string{}
	if volume.ConfigMap != nil {
		files = k.configMap(volume.ConfigMap.Name, false)
	} else {
		for _, source := range volume.Projected.Sources {
			maps.Copy(files, k.configMap(source.ConfigMap.Name, source.ConfigMap.Optional != nil))
		}
	}
	path = k.c.TempDir()
	for key, text := range files {
		k.c.must(os.WriteFile(filepath.Join(path, key), []byte(text), 0o600))
	}
	return path
}

func (k *kubelet) configMap(name string, optional bool) map[string]string {
	configMap, err := k.c.Kube.CoreV1().ConfigMaps(namespace).Get(k.c.Context(), name, metav1.GetOptions{})
	if !optional || !apierrors.IsNotFound(err) {
		k.c.must(err)
	}
	return configMap.Data
}

// kubeconfigOf holds a token that is bound to the pod, and so names its node.
func (k *kubelet) kubeconfigOf(pod *corev1.Pod) string {
	request, err := k.c.Kube.CoreV1().ServiceAccounts(namespace).CreateToken(k.c.Context(), pod.Spec.ServiceAccountName, &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name}},
	}, metav1.CreateOptions{})
	k.c.must(err)
	return k.c.API.KubeconfigFor(request.Status.Token)
}
