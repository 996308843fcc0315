package bench

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"

	"twill/internal/lab"
)

type (
	ingressRule = networkingv1.NetworkPolicyIngressRule
	policyPeer  = networkingv1.NetworkPolicyPeer
)

// A sizeCluster has a server that admits nobody, and a client that each change lets in.
type sizeCluster struct {
	policyCluster
	node           *lab.Node
	client, server *lab.Pod
}

const crowdPods = 2000

func newSizeCluster(b *testing.B, options lab.Options) sizeCluster {
	options.Flags = []string{"--network-policy=enforce"}
	c := sizeCluster{policyCluster: policyCluster{lab.New(b, options), b}}
	c.node = c.AddNodes(2)[0]
	c.server, c.client = c.node.AddPod(appPod(0, 0)), c.node.AddPod(appPod(0, 1))
	c.create("closed")
	return c
}

// BenchmarkLargePolicy measures the agent, with its time in the kernel, over one
// large change. Each figure is from a fresh agent, and all but the first from a dual-stack node.
func BenchmarkLargePolicy(b *testing.B) {
	admitClient := ingressRule{From: []policyPeer{{PodSelector: labelled("app", "app-1")}}}
	rules := append(repeat(10_000, func(i int) ingressRule {
		return ingressRule{From: []policyPeer{{PodSelector: labelled("id", fmt.Sprint(i))}}, Ports: onPort(10_000 + i)}
	}), admitClient)
	single, c := newSizeCluster(b, lab.Options{}), newSizeCluster(b, lab.Options{Families: lab.DualStack})
	c.addCrowd()

	single.measure("10,000 rules, IPv4 only", 1000, 0, func() { single.create("large", rules...) })
	c.measure("10,000 rules", 1000, 0, func() { c.create("large", rules...) })
	c.measure("10,000 peers", 1000, 0, func() {
		c.create("large", ingressRule{From: repeat(10_000, func(i int) policyPeer {
			return policyPeer{NamespaceSelector: &metav1.LabelSelector{}, PodSelector: labelled("id", fmt.Sprint(i))}
		})}, admitClient)
	})
	except := func(all string, count int, format string) func() {
		return func() {
			c.create("large", ingressRule{From: []policyPeer{{IPBlock: &networkingv1.IPBlock{CIDR: all, Except: repeat(count, func(i int) string {
				addr := netip.MustParseAddr(fmt.Sprintf(format, 20+i%200, i/200*2, i*37%250))
				return netip.PrefixFrom(addr, addr.BitLen()).String()
			})}}}}, admitClient)
		}
	}
	c.measure("all but 20,000 IPv4 addresses", 1000, 80, except("0.0.0.0/0", 20_000, "%d.%d.7.%d"))
	c.measure("all but 2,000 IPv6 addresses", 1000, 80, except("::/0", 2000, "2001:%d:%d::%d"))
	c.measure("2,000 policies on one pod, one by one", 2000, 0, func() {
		for i := range 2000 {
			c.create(fmt.Sprint("large-", i), ingressRule{From: []policyPeer{{PodSelector: labelled("id", fmt.Sprint(i))}}, Ports: onPort(10_000 + i)})
		}
		c.create("large", admitClient)
	})

	// No two selectors are the same, and no two rules could be merged.
	c.create("selectors", repeat(200, func(i int) ingressRule {
		open := &metav1.LabelSelector{MatchExpressions: []metav1.LabelSelectorRequirement{{Key: "access", Operator: "In", Values: []string{"open", fmt.Sprint(i)}}}}
		return ingressRule{From: []policyPeer{{NamespaceSelector: open}}, Ports: onPort(10_000 + i)}
	})...)
	c.measure("a label that brings 2,000 pods into 200 selectors", 2000, 120, func() {
		c.setAccess("open")
		c.create("large", admitClient)
	})

	c.setAccess("closed")
	during := Compare(b, 3, Subject{Twill, func() Sample {
		defer c.setAccess("closed")
		c.waitIdle()
		c.setAccess("open")
		peer := c.node.Sh("ip -4 route show proto 116 type unicast | head -1 | cut -d' ' -f1")
		return Sample{
			"meanwhile, a route is repaired": millisToRoutes(b, c.node, 1, func() { c.node.Sh("ip route del %s", strings.TrimSpace(peer)) }),
			"meanwhile, a new pod waits":     c.timeNewPod(c.node, c.client),
		}
	}})
	during.Report("meanwhile, a route is repaired", "ms", Under(1000))
	during.Report("meanwhile, a new pod waits", "ms", Under(1000))

	const behindRules = "while 10,000 rules go in, a new pod waits at most"
	Compare(b, 1, Subject{Twill, func() Sample {
		c.waitIdle()
		c.create("large", rules...)
		longest := 0.0
		lab.Eventually(b, func() error {
			longest = max(longest, c.timeNewPod(c.node, c.client))
			_, err := c.client.DialWithin(5*time.Millisecond, "udp", c.server.Echo(lab.IPv4))
			return err
		})
		return Sample{behindRules: longest}
	}}).Report(behindRules, "ms", Under(1000))
}

// measure reports a change that ends by admitting the client, and then undoes it. A target of 0 MiB is none.
func (c sizeCluster) measure(name string, cpuTarget, memoryTarget float64, change func()) {
	cpu, memory := name+": CPU", name+": peak memory"
	results := Compare(c.b, 1, Subject{Twill, func() Sample {
		c.node.Agent.Restart()
		c.waitIdle()
		if _, err := c.client.DialWithin(100*time.Millisecond, "udp", c.server.Echo(lab.IPv4)); err == nil {
			c.b.Fatalf("%s reaches %s before the change", c.client, c.server)
		}
		used := cpuMillisDuring(c.b, c.node.Agent.Pid(), func() {
			change()
			c.waitEcho(c.client, c.server)
			c.waitIdle()
		})
		return Sample{cpu: used, memory: peakMemoryMiB(c.b, c.node.Agent.Pid())}
	}})
	results.Report(cpu, "ms", Under(cpuTarget))
	if memoryTarget == 0 {
		results.Report(memory, "MiB")
	} else {
		results.Report(memory, "MiB", Under(memoryTarget))
	}
	stopOn(c.b, c.Kube.NetworkingV1().NetworkPolicies("ns-0").DeleteCollection(c.b.Context(), metav1.DeleteOptions{}, metav1.ListOptions{
		FieldSelector: "metadata.name!=closed,metadata.name!=selectors",
	}))
}

// waitIdle waits for half a second in which the agent does next to nothing.
func (c sizeCluster) waitIdle() {
	lab.Eventually(c.b, func() error {
		if used := cpuMillisDuring(c.b, c.node.Agent.Pid(), func() { time.Sleep(500 * time.Millisecond) }); used > 5 {
			return fmt.Errorf("the agent still uses %.0f ms in 500", used)
		}
		return nil
	})
}

// create makes a policy for the server.
func (c sizeCluster) create(name string, rules ...ingressRule) {
	_, err := c.Kube.NetworkingV1().NetworkPolicies("ns-0").Create(c.b.Context(), &networkingv1.NetworkPolicy{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec:       networkingv1.NetworkPolicySpec{PodSelector: *labelled("app", "app-0"), Ingress: rules},
	}, metav1.CreateOptions{})
	stopOn(c.b, err)
}

// addCrowd makes a namespace with the IPv4 pods of nodes that aren't there.
func (c sizeCluster) addCrowd() {
	ctx, core := c.b.Context(), c.Kube.CoreV1()
	_, err := core.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "crowd"}}, metav1.CreateOptions{})
	stopOn(c.b, err)
	eightAtATime(c.b, crowdPods, func(i int) error {
		pod, err := core.Pods("crowd").Create(ctx, &corev1.Pod{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("remote-", i), Labels: map[string]string{"id": fmt.Sprint(i)}},
			Spec:       corev1.PodSpec{NodeName: fmt.Sprint("node", 100+i/100), Containers: []corev1.Container{{Name: "app", Image: "app"}}},
		}, metav1.CreateOptions{})
		if err == nil {
			pod.Status.Phase, pod.Status.PodIP = corev1.PodRunning, fmt.Sprintf("10.244.%d.%d", 100+i/100, 2+2*(i%100))
			_, err = core.Pods(pod.Namespace).UpdateStatus(ctx, pod, metav1.UpdateOptions{})
		}
		return err
	})
}

func (c sizeCluster) setAccess(value string) {
	patch := fmt.Appendf(nil, `{"metadata": {"labels": {"access": %q}}}`, value)
	_, err := c.Kube.CoreV1().Namespaces().Patch(c.b.Context(), "crowd", types.MergePatchType, patch, metav1.PatchOptions{})
	stopOn(c.b, err)
}

func labelled(key, value string) *metav1.LabelSelector {
	return &metav1.LabelSelector{MatchLabels: map[string]string{key: value}}
}

func onPort(port int) []networkingv1.NetworkPolicyPort {
	return []networkingv1.NetworkPolicyPort{{Port: new(intstr.FromInt(port))}}
}

func repeat[T any](count int, item func(i int) T) []T {
	items := make([]T, count)
	for i := range items {
		items[i] = item(i)
	}
	return items
}
