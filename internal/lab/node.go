package lab

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"

	"github.com/joho/godotenv"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"twill/internal/lab/sandbox"
)

// Where a node keeps things.
const (
	NetConfPath   = "/etc/kube-flannel/net-conf.json"
	SubnetEnvPath = "/run/flannel/subnet.env"
	ConflistPath  = "/etc/cni/net.d/10-flannel.conflist"
	PluginDir     = "/opt/cni/bin"
)

// NodeOptions describes a node.
type NodeOptions struct {
	// Name replaces node1, node2 and so on.
	Name string
	// Flannel runs upstream's agent and plugins; see NeedFlannel.
	Flannel bool
	// Flags and Env follow the cluster's.
	Flags, Env []string
	// Segment replaces Cluster.Underlay.
	Segment *Segment
	// PodCIDRs replaces the lab's choice. Empty but not nil means none.
	PodCIDRs []netip.Prefix
	// Annotations go on the Node object.
	Annotations map[string]string
	// Stopped leaves it to the test to start the agent.
	Stopped bool
}

// A Node is a machine with one NIC, eth0, an agent and the CNI plugin.
type Node struct {
	*Host
	Agent *Process
	// PodCIDRs is what Register puts in the Node object.
	PodCIDRs []netip.Prefix
	// Kubeconfig holds the agent's own token.
	Kubeconfig string

	c       *Cluster
	options NodeOptions
}

// AddNode adds a node, and waits until its agent is ready.
func (c *Cluster) AddNode(options ...NodeOptions) *Node {
	c.t.Helper()
	return c.AddNodes(1, options...)[0]
}

// AddNodes adds nodes that start together.
func (c *Cluster) AddNodes(count int, options ...NodeOptions) []*Node {
	c.t.Helper()
	o := optional(options)
	nodes := make([]*Node, count)
	for i := range nodes {
		nodes[i] = c.newNode(o)
	}
	var started []*Process
	for _, n := range nodes {
		if !o.Stopped {
			n.Agent.Launch()
			started = append(started, n.Agent)
		}
		if c.Options.KubeProxy != "" {
			started = append(started, n.launchKubeProxy(c.Options.KubeProxy))
		}
	}
	for _, process := range started {
		process.WaitReady()
	}
	return nodes
}

func (c *Cluster) newNode(options NodeOptions) *Node {
	c.t.Helper()
	number := int(c.lastNode.Add(1))
	name := cmp.Or(options.Name, fmt.Sprint("node", number))
	n := &Node{Host: NewHost(c.t, name, sandbox.NewHost(c.t)), PodCIDRs: options.PodCIDRs, c: c, options: options}
	cmp.Or(options.Segment, c.Underlay).Connect(n)
	n.Agent = newProcess(c.t, n.Namespace, "the agent on "+name)
	n.Agent.Ready = func() error {
		_, err := n.Get(HealthURL + "/readyz")
		return err
	}
	if c.Kube != nil {
		if n.PodCIDRs == nil {
			for _, family := range c.Options.Families {
				n.PodCIDRs = append(n.PodCIDRs, c.Subnet(family, number))
			}
		}
		n.WriteFile(NetConfPath, c.NetConf())
		n.Register()
		n.Kubeconfig = c.API.KubeconfigFor(n.agentToken())
	}
	software := Twill
	if options.Flannel || c.Options.Flannel {
		software = Flannel
	}
	n.InstallAgent(software)
	n.InstallPlugins(software)
	return n
}

// Register creates the Node object, as a kubelet and the controller manager
// would. AddNode has done it once.
func (n *Node) Register() {
	n.t.Helper()
	// Every kubelet sets this annotation, and Flannel crashes on a Node with none.
	annotations := map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"}
	maps.Copy(annotations, n.options.Annotations)
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: n.Name, Annotations: annotations}}
	for _, cidr := range n.PodCIDRs {
		node.Spec.PodCIDRs = append(node.Spec.PodCIDRs, cidr.String())
		node.Spec.PodCIDR = node.Spec.PodCIDRs[0]
	}
	for _, ip := range n.IPs {
		node.Status.Addresses = append(node.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: ip.String()})
	}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	_, err := n.c.Kube.CoreV1().Nodes().Create(context.Background(), node, metav1.CreateOptions{})
	must(n.t, err)
}

// Unregister deletes the Node object. The agent's token stays valid.
func (n *Node) Unregister() {
	n.t.Helper()
	must(n.t, n.c.Kube.CoreV1().Nodes().Delete(context.Background(), n.Name, metav1.DeleteOptions{}))
}

// Remove takes the node out of the cluster: off the wire, and out of the API.
func (n *Node) Remove() {
	n.t.Helper()
	n.Agent.Kill()
	n.Run("ip", "link", "del", "eth0")
	if n.c.Kube != nil {
		n.Unregister()
	}
}

// Object returns the Node object as it is now.
func (n *Node) Object() *corev1.Node {
	n.t.Helper()
	node, err := n.c.Kube.CoreV1().Nodes().Get(context.Background(), n.Name, metav1.GetOptions{})
	must(n.t, err)
	return node
}

// Patch changes the Node object with a JSON merge patch, made as by fmt.Sprintf.
func (n *Node) Patch(format string, args ...any) {
	n.t.Helper()
	_, err := n.c.Kube.CoreV1().Nodes().
		Patch(context.Background(), n.Name, types.MergePatchType, fmt.Appendf(nil, format, args...), metav1.PatchOptions{})
	must(n.t, err)
}

// Annotation returns one of the node's lease annotations, such as "public-ip".
func (n *Node) Annotation(name string) string {
	n.t.Helper()
	return n.Object().Annotations["flannel.alpha.coreos.com/"+name]
}

// SubnetEnv returns the variables of subnet.env: none if there is no such file.
func (n *Node) SubnetEnv() map[string]string {
	n.t.Helper()
	text, _ := n.ReadFile(SubnetEnvPath)
	env, err := godotenv.Unmarshal(text)
	must(n.t, err)
	return env
}

// Subnet returns the node's pod subnet according to subnet.env, with either
// store, or the zero Prefix.
func (n *Node) Subnet(family Family) netip.Prefix {
	n.t.Helper()
	gateway, _ := netip.ParsePrefix(n.SubnetEnv()[[...]string{"FLANNEL_SUBNET", "FLANNEL_IPV6_SUBNET"}[family]])
	return gateway.Masked()
}
