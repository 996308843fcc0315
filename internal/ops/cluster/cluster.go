// Package cluster runs twill's commands on every node, and merges the answers.
// It starts them in the agents' pods, as `kubectl exec` would, so it needs no
// open port and has only its caller's rights. It builds on any system.
package cluster

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"twill/internal/suggest"
)

const (
	// The manifest and the chart give these to the agents' pods, as Flannel's do.
	agentLabel, agentContainer = "app=flannel", "kube-flannel"
	pageSize                   = 500
)

// usualNamespaces are the only ones searched: in any other, a tenant could give
// a pod the agents' label.
var usualNamespaces = []string{"kube-flannel", "kube-system"}

// A Client reaches the agents of one cluster.
type Client struct {
	config *rest.Config
	core   *corev1client.CoreV1Client
}

// New returns a client for the API server that config describes.
func New(config *rest.Config) (*Client, error) {
	lists := rest.CopyConfig(config)
	lists.ContentType, lists.QPS = runtime.ContentTypeProtobuf, -1
	core, err := corev1client.NewForConfig(lists)
	return &Client{config, core}, err
}

// A Node is one node, with the way to its agent.
type Node struct {
	Name string

	// ranges holds the node's pod subnets and its own addresses.
	ranges                    []netip.Prefix
	namespace, pod, container string
	// unavailable says why there is no use in asking.
	unavailable string
}

// Nodes returns the Linux nodes in order of name, or only the one that is
// named. Namespace is that of the agents, or empty for the usual ones.
func (c *Client) Nodes(ctx context.Context, namespace, only string) ([]Node, error) {
	nodes, err := c.listNodes(ctx)
	if err != nil {
		return nil, fmt.Errorf("listing the nodes: %w", err)
	}
	options := metav1.ListOptions{LabelSelector: agentLabel}
	if only != "" {
		if nodes[only] == nil {
			return nil, fmt.Errorf("there is no Linux node %q%s", only, suggest.Hint(only, "%s", sortedKeys(nodes)))
		}
		nodes, options.FieldSelector = map[string]*Node{only: nodes[only]}, fields.OneTermEqualSelector("spec.nodeName", only).String()
	}
	namespaces := usualNamespaces
	if namespace != "" {
		namespaces = []string{namespace}
	}
	if err := c.findAgents(ctx, namespaces, options, nodes); err != nil {
		return nil, err
	}
	var sorted []Node
	for _, name := range sortedKeys(nodes) {
		if nodes[name].pod == "" {
			nodes[name].unavailable = cmp.Or(nodes[name].unavailable, "it has no agent's pod")
		}
		sorted = append(sorted, *nodes[name])
	}
	return sorted, nil
}

func (c *Client) listNodes(ctx context.Context) (map[string]*Node, error) {
	nodes := map[string]*Node{}
	for options := (metav1.ListOptions{LabelSelector: corev1.LabelOSStable + "!=windows", Limit: pageSize}); ; {
		page, err := c.core.Nodes().List(ctx, options)
		if err != nil {
			return nil, err
		}
		for i := range page.Items {
			nodes[page.Items[i].Name] = readNode(&page.Items[i])
		}
		if options.Continue = page.Continue; page.Continue == "" {
			return nodes, nil
		}
	}
}

func readNode(object *corev1.Node) *Node {
	node := &Node{Name: object.Name}
	for _, text := range object.Spec.PodCIDRs {
		if pods, err := netip.ParsePrefix(text); err == nil {
			node.ranges = append(node.ranges, pods)
		}
	}
	for _, address := range object.Status.Addresses {
		if addr, err := netip.ParseAddr(address.Address); err == nil {
			node.ranges = append(node.ranges, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	for _, condition := range object.Status.Conditions {
		if condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionUnknown {
			node.unavailable = "its kubelet has stopped reporting"
		}
	}
	return node
}

// findAgents fills in the pods from the first namespace that has any.
func (c *Client) findAgents(ctx context.Context, namespaces []string, first metav1.ListOptions, nodes map[string]*Node) error {
	var refusal error
	first.Limit = pageSize
	for _, namespace := range namespaces {
		found := false
		for options := first; ; {
			page, err := c.core.Pods(namespace).List(ctx, options)
			if apierrors.IsForbidden(err) {
				refusal = cmp.Or(refusal, err)
				break
			} else if err != nil {
				return fmt.Errorf("listing the agents' pods: %w", err)
			}
			for i := range page.Items {
				if node := nodes[page.Items[i].Spec.NodeName]; node != nil {
					node.takeAgent(&page.Items[i])
					found = true
				}
			}
			if options.Continue = page.Continue; page.Continue == "" {
				break
			}
		}
		if found {
			return nil
		}
	}
	if refusal != nil {
		return fmt.Errorf("listing the agents' pods: %w", refusal)
	}
	return fmt.Errorf("found no agent (a pod with the label %s) in %s; install twill, or name its namespace with --agent-namespace",
		agentLabel, strings.Join(namespaces, " or "))
}

// takeAgent notes a pod. During a rollout a node has two, and the running one wins.
func (n *Node) takeAgent(pod *corev1.Pod) {
	if n.pod != "" && (pod.Status.Phase != corev1.PodRunning || pod.DeletionTimestamp != nil) {
		return
	}
	n.namespace, n.pod, n.container = pod.Namespace, pod.Name, pod.Spec.Containers[0].Name
	if slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == agentContainer }) {
		n.container = agentContainer
	}
}
