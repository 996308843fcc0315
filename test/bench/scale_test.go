package bench

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"twill/internal/lab"
)

const (
	// settleTime is for what a start does after readiness, such as loading the fast path,
	// and for the event that the bridge sends 15 s after it gets a port.
	settleTime    = 17 * time.Second
	idleTime      = 10 * time.Second
	statusUpdates = 1000
	// podsOnANode is the kubelet's default limit.
	podsOnANode = 110
	// largestCluster is the most that Kubernetes supports, and where the targets apply.
	largestCluster = 5000

	figureStart       = "start to every peer programmed"
	figureStartCPU    = "CPU for a start"
	figureStartMemory = "peak memory"
	figureServerCPU   = "the API server's CPU for a start"
	figureRequests    = "requests about Nodes for a start"
)

// A crowd is a cluster with many Node objects, and one real node for each subject.
type crowd struct {
	*lab.Cluster
	b     *testing.B
	size  int
	nodes map[string]*lab.Node
}

// BenchmarkScale measures one agent among many Nodes on the real API server.
func BenchmarkScale(b *testing.B) {
	for _, size := range []int{100, 1000, largestCluster} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			c := newCrowd(b, size)
			targets := func(targets ...Target) []Target {
				if size < largestCluster {
					return nil
				}
				return targets
			}
			starts := c.compare(5, c.start)
			starts.Report(figureStart, "ms", targets(TimesLess(2, Flannel))...)
			starts.Report(figureStartCPU, "ms")
			starts.Report(figureStartMemory, "MiB", targets(Under(50))...)
			starts.Report(figureServerCPU, "ms")
			starts.Report(figureRequests, "count")

			for _, node := range c.nodes {
				c.launch(node)
				for range podsOnANode {
					stopOn(b, node.NewPod().Add())
				}
			}
			time.Sleep(settleTime)
			report := func(figure, unit string, rounds int, target Target, measure func(*lab.Node) float64) {
				c.compare(rounds, func(node *lab.Node) Sample { return Sample{figure: measure(node)} }).Report(figure, unit, targets(target)...)
			}
			report("idle CPU with 110 pods", "ms a second", 1, TimesLess(10, Flannel), func(node *lab.Node) float64 {
				return cpuMillisDuring(b, node.Agent.Pid(), func() { time.Sleep(idleTime) }) / idleTime.Seconds()
			})
			report("CPU for 1,000 status updates", "ms", 1, TimesLess(2, Flannel), func(node *lab.Node) float64 {
				return cpuMillisDuring(b, node.Agent.Pid(), c.postStatuses)
			})
			report("a new node, from annotation to route", "ms", 31, AtMost(1, Flannel), c.admit)
			report("peak memory after all that", "MiB", 1, Under(50), func(node *lab.Node) float64 { return peakMemoryMiB(b, node.Agent.Pid()) })
			const private = "memory then, without the program's file"
			c.compare(1, func(node *lab.Node) Sample { return Sample{private: statusMiB(b, node.Agent.Pid(), "RssAnon")} }).Report(private, "MiB")
		})
	}
}

func newCrowd(b *testing.B, size int) *crowd {
	c := &crowd{Cluster: newWideCluster(b, lab.IPv4), b: b, size: size}
	// No machine stands behind these Nodes, so every probe would fail. BenchmarkProbes has their cost.
	c.nodes = map[string]*lab.Node{Twill: c.AddNode(lab.NodeOptions{Flags: []string{"--peer-probes=off"}})}
	if lab.HasFlannel() {
		c.nodes[Flannel] = c.AddNode(lab.NodeOptions{Flannel: true})
	}
	for _, node := range c.nodes {
		node.Agent.Kill()
	}
	eightAtATime(b, size, func(i int) error {
		_, err := c.Kube.CoreV1().Nodes().Create(b.Context(), realisticPeer(c.Cluster, i), metav1.CreateOptions{})
		return err
	})
	return c
}

func (c *crowd) compare(rounds int, measure func(*lab.Node) Sample) *Results {
	var subjects []Subject
	for _, name := range []string{Twill, Flannel} {
		if node := c.nodes[name]; node != nil {
			subjects = append(subjects, Subject{name, func() Sample { return measure(node) }})
		}
	}
	return Compare(c.b, rounds, subjects...)
}

func (c *crowd) launch(node *lab.Node) Sample { return launchAmong(c.b, node, c.size+len(c.nodes)-1) }

// launchAmong starts an agent on a node with no tunnel yet, and leaves it running.
func launchAmong(b *testing.B, node *lab.Node, peers int) Sample {
	node.Sh("ip link del flannel.1 || ip link del flannel-v6.1")
	took := millisToRoutes(b, node, peers, node.Agent.Launch)
	node.Agent.WaitReady()
	pid := node.Agent.Pid()
	return Sample{figureStart: took, figureStartCPU: cpuMillis(b, pid), figureStartMemory: peakMemoryMiB(b, pid)}
}

// start measures one start, with no other agent running.
func (c *crowd) start(node *lab.Node) (sample Sample) {
	requests := c.nodeRequests()
	serverCPU := cpuMillisDuring(c.b, c.API.Pid(), func() { sample = c.launch(node) })
	node.Agent.Kill()
	sample[figureServerCPU], sample[figureRequests] = serverCPU, c.nodeRequests()-requests
	return sample
}

// The server counts a watch under the one name until it ends, and then under the other.
var nodeRequestMetric = regexp.MustCompile(`^apiserver_(request_total|longrunning_requests)\{.*,resource="nodes",.*\} (\d+)`)

func (c *crowd) nodeRequests() (total float64) {
	metrics, err := c.Kube.RESTClient().Get().AbsPath("/metrics").DoRaw(c.b.Context())
	stopOn(c.b, err)
	for line := range strings.Lines(string(metrics)) {
		if match := nodeRequestMetric.FindStringSubmatch(line); match != nil {
			count, err := strconv.ParseFloat(match[2], 64)
			stopOn(c.b, err)
			total += count
		}
	}
	return total
}

func (c *crowd) postStatuses() {
	eightAtATime(c.b, statusUpdates, func(i int) error {
		patch := fmt.Appendf(nil, `{"status":{"conditions":[{"type":"Ready","message":"posted at %d"}]}}`, time.Now().UnixNano())
		_, err := c.Kube.CoreV1().Nodes().PatchStatus(c.b.Context(), peerName(i%c.size), patch)
		return err
	})
}

// admit adds a Node, and times the way from its annotation to its route on one node.
func (c *crowd) admit(node *lab.Node) float64 {
	nodes, peer := c.Kube.CoreV1().Nodes(), realisticPeer(c.Cluster, c.size)
	c.size++
	patch, err := json.Marshal(map[string]metav1.ObjectMeta{"metadata": {Annotations: peer.Annotations}})
	stopOn(c.b, err)
	peer.Annotations = nil
	_, err = nodes.Create(c.b.Context(), peer, metav1.CreateOptions{})
	stopOn(c.b, err)
	time.Sleep(50 * time.Millisecond) // The last one's route must not count for this one.
	return millisToRoutes(c.b, node, 1, func() {
		_, err := nodes.Patch(c.b.Context(), peer.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
		stopOn(c.b, err)
	})
}
