package lab

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/netip"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab/sandbox"
)

// PodOptions describes a pod.
type PodOptions struct {
	// Name replaces pod1, pod2 and so on.
	Name string
	// Namespace replaces "default", and is created if need be.
	Namespace string
	Labels    map[string]string
	// Ports go in the Pod object, and are served. Host ports reach the plugin.
	Ports []corev1.ContainerPort
	// Unlisted makes no Pod object. Publish makes it later.
	Unlisted bool
}

// A Pod is a network namespace that the node's conflist has set up.
type Pod struct {
	*Host
	Node    *Node
	Options PodOptions
	// Runtime is what the plugins are told. It may be changed before Add.
	Runtime *libcni.RuntimeConf
	// Result is what ADD returned.
	Result *types100.Result

	listed bool
}

// AddPod starts a pod as a kubelet would: the Pod object, then ADD, then the
// addresses in its status.
func (n *Node) AddPod(options ...PodOptions) *Pod {
	n.t.Helper()
	p := n.NewPod(options...)
	listed := n.c.Kube != nil && !p.Options.Unlisted
	if listed {
		p.create()
	}
	must(n.t, p.Add())
	if listed {
		p.Publish()
	}
	return p
}

// NewPod makes a pod's namespace and no more, for tests that call Add.
func (n *Node) NewPod(options ...PodOptions) *Pod {
	n.t.Helper()
	o, number := optional(options), n.c.lastPod.Add(1)
	o.Name, o.Namespace = cmp.Or(o.Name, fmt.Sprint("pod", number)), cmp.Or(o.Namespace, metav1.NamespaceDefault)
	p := &Pod{Host: NewHost(n.t, o.Name, sandbox.NewNet(n.t)), Node: n, Options: o}
	id := fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, o.Name, number)))
	p.Runtime = &libcni.RuntimeConf{
		ContainerID: id, NetNS: p.Path(), IfName: "eth0",
		Args: [][2]string{
			{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", o.Namespace}, {"K8S_POD_NAME", o.Name}, {"K8S_POD_INFRA_CONTAINER_ID", id},
		},
		CapabilityArgs: map[string]any{},
	}

	var mappings []portMapping
	served := map[int32]bool{EchoPort: true}
	for _, port := range o.Ports {
		if !served[port.ContainerPort] {
			served[port.ContainerPort] = true
			p.Serve(uint16(port.ContainerPort))
		}
		if port.HostPort != 0 {
			protocol := strings.ToLower(string(cmp.Or(port.Protocol, corev1.ProtocolTCP)))
			mappings = append(mappings, portMapping{port.HostPort, port.ContainerPort, protocol, port.HostIP})
		}
	}
	if mappings != nil {
		p.Runtime.CapabilityArgs["portMappings"] = mappings
	}
	return p
}

type portMapping struct {
	HostPort      int32  `json:"hostPort"`
	ContainerPort int32  `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP,omitempty"`
}

// CNI calls f on the node, with a runtime's view of its plugins and conflist.
func (n *Node) CNI(f func(context.Context, *libcni.CNIConfig, *libcni.NetworkConfigList) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	return n.Do(func() error {
		list, err := libcni.NetworkConfFromFile(ConflistPath)
		if err != nil {
			return err
		}
		// A failing plugin's standard error is still in the error.
		quiet := &invoke.DefaultExec{RawExec: new(invoke.RawExec)}
		return f(ctx, libcni.NewCNIConfig([]string{PluginDir}, quiet), list)
	})
}

// Add calls the plugins' ADD, and records the result.
func (p *Pod) Add() error {
	return p.Node.CNI(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		result, err := cni.AddNetworkList(ctx, list, p.Runtime)
		if err != nil {
			return fmt.Errorf("ADD %s on %s: %w", p, p.Node, err)
		}
		if p.Result, err = types100.GetResult(result); err != nil {
			return err
		}
		p.IPs = nil
		for _, ip := range p.Result.IPs {
			addr, _ := netip.AddrFromSlice(ip.Address.IP)
			p.IPs = append(p.IPs, addr.Unmap())
		}
		return nil
	})
}

// Del calls the plugins' DEL.
func (p *Pod) Del() error {
	return p.Node.CNI(func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		if err := cni.DelNetworkList(ctx, list, p.Runtime); err != nil {
			return fmt.Errorf("DEL %s on %s: %w", p, p.Node, err)
		}
		return nil
	})
}

// Remove ends the pod as a kubelet would: DEL, its namespace, its Pod object.
func (p *Pod) Remove() {
	p.t.Helper()
	must(p.t, p.Del())
	p.Close()
	if p.listed {
		pods := p.Node.c.Kube.CoreV1().Pods(p.Options.Namespace)
		must(p.t, pods.Delete(context.Background(), p.Name, *metav1.NewDeleteOptions(0)))
		p.listed = false
	}
}

func (p *Pod) create() {
	p.t.Helper()
	ctx, core := context.Background(), p.Node.c.Kube.CoreV1()
	if p.Options.Namespace != metav1.NamespaceDefault {
		namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: p.Options.Namespace}}
		if _, err := core.Namespaces().Create(ctx, namespace, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
			must(p.t, err)
		}
	}
	_, err := core.Pods(p.Options.Namespace).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: p.Name, Labels: maps.Clone(p.Options.Labels)},
		Spec: corev1.PodSpec{
			NodeName:   p.Node.Name,
			Containers: []corev1.Container{{Name: "echo", Image: "echo", Ports: p.Options.Ports}},
		},
	}, metav1.CreateOptions{})
	must(p.t, err)
	p.listed = true
}

// Publish puts the pod's addresses in its Pod object, which it makes if need be.
func (p *Pod) Publish() {
	p.t.Helper()
	if !p.listed {
		p.create()
	}
	pod := p.Object()
	pod.Status.Phase, pod.Status.PodIP, pod.Status.PodIPs = corev1.PodRunning, p.IPs[0].String(), nil
	for _, ip := range p.IPs {
		pod.Status.PodIPs = append(pod.Status.PodIPs, corev1.PodIP{IP: ip.String()})
	}
	_, err := p.Node.c.Kube.CoreV1().Pods(pod.Namespace).UpdateStatus(context.Background(), pod, metav1.UpdateOptions{})
	must(p.t, err)
}

// Object returns the Pod object as it is now.
func (p *Pod) Object() *corev1.Pod {
	p.t.Helper()
	pod, err := p.Node.c.Kube.CoreV1().Pods(p.Options.Namespace).Get(context.Background(), p.Name, metav1.GetOptions{})
	must(p.t, err)
	return pod
}
