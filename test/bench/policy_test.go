package bench

import (
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/yaml"

	"twill/internal/lab"
)

// The cluster has 100 namespaces of 10 apps, each with a policy and 10 pods.
const (
	policyNamespaces = 100
	policyApps       = 10
	policyPods       = 10_000
	policyLocalPods  = 110

	noPolicy = "no policy"
)

// appPolicy isolates an app both ways. Its peers range from ten pods to all of
// them, and the rule that the measured connections need comes last.
const appPolicy = `
podSelector: {matchLabels: {app: app-%[1]d}}
policyTypes: [Ingress, Egress]
ingress:
- from: [{namespaceSelector: {matchLabels: {team: team-%[2]d}}}]
  ports: [{port: metrics}]
- from: [{ipBlock: {cidr: 172.16.0.0/12, except: [172.16.%[1]d.0/24]}}, {namespaceSelector: {}}]
  ports: [{port: 8000, endPort: 8100}]
- from: [{podSelector: {matchLabels: {app: app-%[3]d}}}]
egress:
- to: [{namespaceSelector: {}, podSelector: {matchLabels: {app: app-%[3]d}}}]
  ports: [{port: 53, protocol: UDP}, {port: 53}]
- to: [{podSelector: {}}]
`

type policyCluster struct {
	*lab.Cluster
	b *testing.B
}

func appPod(namespace, app int) lab.PodOptions {
	return lab.PodOptions{Namespace: fmt.Sprint("ns-", namespace), Labels: map[string]string{"app": fmt.Sprint("app-", app)}}
}

// policy returns an app's policy, which admits another app of its namespace.
func (c policyCluster) policy(namespace, app, admitted int) *networkingv1.NetworkPolicy {
	policy := &networkingv1.NetworkPolicy{ObjectMeta: metav1.ObjectMeta{Namespace: fmt.Sprint("ns-", namespace), Name: fmt.Sprint("app-", app)}}
	stopOn(c.b, yaml.UnmarshalStrict(fmt.Appendf(nil, appPolicy, app, namespace%10, admitted), &policy.Spec))
	return policy
}

// populate makes the namespaces, the policies, and the pods of nodes that aren't there.
func (c policyCluster) populate(pods int) {
	ctx, core := c.b.Context(), c.Kube.CoreV1()
	eightAtATime(c.b, policyNamespaces, func(i int) error {
		meta := metav1.ObjectMeta{Name: fmt.Sprint("ns-", i), Labels: map[string]string{"team": fmt.Sprint("team-", i/10)}}
		_, err := core.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: meta}, metav1.CreateOptions{})
		return err
	})
	eightAtATime(c.b, policyNamespaces*policyApps, func(i int) error {
		policy := c.policy(i/policyApps, i%policyApps, (i+1)%policyApps)
		_, err := c.Kube.NetworkingV1().NetworkPolicies(policy.Namespace).Create(ctx, policy, metav1.CreateOptions{})
		return err
	})
	eightAtATime(c.b, pods, func(i int) error {
		options, node := appPod(i%policyNamespaces, i/policyNamespaces%policyApps), 100+i/100
		options.Labels["pod-template-hash"] = fmt.Sprint(i % 1000)
		pod, err := core.Pods(options.Namespace).Create(ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("remote-", i), Labels: options.Labels},
			Spec: corev1.PodSpec{NodeName: fmt.Sprint("node", node), Containers: []corev1.Container{
				{Name: "app", Image: "app", Ports: []corev1.ContainerPort{{Name: "metrics", ContainerPort: 9090}}},
			}},
		}, metav1.CreateOptions{})
		if err == nil {
			pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, fmt.Sprintf("10.244.%d.%d", node, 2+i%100)
			_, err = core.Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{})
		}
		return err
	})
}

// BenchmarkPolicy runs a node with 110 pods among 10,000 pods and 1,000 policies.
func BenchmarkPolicy(b *testing.B) {
	c := policyCluster{lab.New(b), b}
	c.populate(policyPods - policyLocalPods)
	guarded := c.AddNodes(2, lab.NodeOptions{Flags: []string{"--network-policy=enforce"}})
	open := c.AddNodes(2, lab.NodeOptions{Flags: []string{"--network-policy=off"}})
	home := guarded[0]

	// App 0 admits app 1, and not app 2.
	server, neighbour, stranger := home.AddPod(appPod(0, 0)), home.AddPod(appPod(0, 1)), home.AddPod(appPod(0, 2))
	for i := 3; i < policyLocalPods; i++ {
		home.AddPod(appPod(i%policyNamespaces, (i+i/policyNamespaces)%policyApps))
	}
	client := guarded[1].AddPod(appPod(0, 1))
	lab.Reach(b, client, server)

	changes := Compare(b, 15, Subject{Twill, func() Sample {
		admit := func(app int) func() {
			policy := c.policy(0, 0, app)
			return func() {
				_, err := c.Kube.NetworkingV1().NetworkPolicies(policy.Namespace).Update(b.Context(), policy, metav1.UpdateOptions{})
				stopOn(b, err)
			}
		}
		label := func(app int) func() {
			return func() {
				patch := fmt.Appendf(nil, `{"metadata": {"labels": {"app": "app-%d"}}}`, app)
				_, err := c.Kube.CoreV1().Pods("ns-0").Patch(b.Context(), stranger.Name, types.MergePatchType, patch, metav1.PatchOptions{})
				stopOn(b, err)
			}
		}
		return Sample{
			"a policy's change is enforced": c.timeOpening(stranger, server, admit(2), admit(1)),
			"a label's change is enforced":  c.timeOpening(stranger, server, label(1), label(2)),
			"a new pod waits":               c.timeNewPod(home, server),
		}
	}})
	changes.Report("a policy's change is enforced", "ms", Under(100))
	changes.Report("a label's change is enforced", "ms", Under(100))
	changes.Report("a new pod waits", "ms")

	connecting := func(name string, near, far, server *lab.Pod) Subject {
		lab.Reach(b, far, server)
		listener := c.listen(server)
		return Subject{name, func() Sample {
			return Sample{
				"new connections on one node":  c.connectionRate(near, server, listener),
				"new connections across nodes": c.connectionRate(far, server, listener),
			}
		}}
	}
	rates := Compare(b, 41, connecting(Twill, neighbour, client, server), connecting(noPolicy, open[0].AddPod(), open[1].AddPod(), open[0].AddPod()))
	rates.Report("new connections on one node", "1/s", AtLeast(0.9, noPolicy))
	rates.Report("new connections across nodes", "1/s", AtLeast(0.9, noPolicy))

	starts := Compare(b, 3, Subject{Twill, func() Sample {
		sample := Sample{"the agent's peak memory": peakMemoryMiB(b, home.Agent.Pid())}
		home.Agent.Stop()
		sample["start to ready"] = Millis(home.Agent.Start)
		return sample
	}})
	starts.Report("the agent's peak memory", "MiB", Under(100))
	starts.Report("start to ready", "ms")
}

// timeOpening returns the milliseconds from asking the API server for a change
// to the first echo that it lets through. Then it undoes the change.
func (c policyCluster) timeOpening(from, to *lab.Pod, change, undo func()) float64 {
	lab.Eventually(c.b, func() error {
		if _, err := from.DialWithin(100*time.Millisecond, "udp", to.Echo(lab.IPv4)); err == nil {
			return fmt.Errorf("%s reaches %s before the change", from, to)
		}
		return nil
	})
	defer undo()
	return Millis(func() {
		change()
		c.waitEcho(from, to)
	})
}

// timeNewPod returns the milliseconds from the end of ADD to the pod's first echo.
func (c policyCluster) timeNewPod(node *lab.Node, to *lab.Pod) float64 {
	pod, pods := node.NewPod(appPod(0, 1)), c.Kube.CoreV1().Pods("ns-0")
	object := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: pod.Name, Labels: pod.Options.Labels}, Spec: to.Object().Spec}
	_, err := pods.Create(c.b.Context(), object, metav1.CreateOptions{})
	stopOn(c.b, err)
	stopOn(c.b, pod.Add())
	waited := Millis(func() { c.waitEcho(pod, to) })
	pod.Remove()
	stopOn(c.b, pods.Delete(c.b.Context(), pod.Name, *metav1.NewDeleteOptions(0)))
	return waited
}

// waitEcho sends a datagram every millisecond until one comes back.
func (c policyCluster) waitEcho(from, to *lab.Pod) {
	conn, err := from.DialContext(c.b.Context(), "udp", to.Echo(lab.IPv4).String())
	stopOn(c.b, err)
	defer conn.Close()
	for deadline := time.Now().Add(lab.Patience); time.Now().Before(deadline); {
		stopOn(c.b, conn.SetReadDeadline(time.Now().Add(time.Millisecond)))
		_, err = conn.Write([]byte{0})
		stopOn(c.b, err)
		if _, err = conn.Read(make([]byte, 1)); err == nil {
			return
		}
	}
	stopOn(c.b, err)
}

const ratePort = 9000

func (c policyCluster) listen(server *lab.Pod) (listener int) {
	server.Must(func() (err error) {
		if listener, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		c.b.Cleanup(func() { _ = unix.Close(listener) })
		if err := unix.Bind(listener, &unix.SockaddrInet4{Port: ratePort}); err != nil {
			return err
		}
		return unix.Listen(listener, 1)
	})
	return listener
}

// connectionRate opens and closes TCP connections. One thread plays both ends,
// so that the kernel's work is all there is to measure.
func (c policyCluster) connectionRate(from, to *lab.Pod, listener int) (perSecond float64) {
	const connections = 250
	address := &unix.SockaddrInet4{Addr: to.IP(lab.IPv4).As4(), Port: ratePort}
	from.Must(func() error {
		start := time.Now()
		for range connections {
			if err := connectOnce(address, listener); err != nil {
				return fmt.Errorf("connect from %s to %s: %w", from, to, err)
			}
		}
		perSecond = connections / time.Since(start).Seconds()
		return nil
	})
	return perSecond
}

func connectOnce(address unix.Sockaddr, listener int) error {
	client, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(client)
	if err := unix.Connect(client, address); err != nil {
		return err
	}
	server, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
	if err != nil {
		return err
	}
	return unix.Close(server)
}
