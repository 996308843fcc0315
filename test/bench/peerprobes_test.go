package bench

import (
	"testing"
	"time"

	"twill/internal/lab"
)

// BenchmarkProbes measures what the peer probes add to an idle agent. Five
// nodes are enough for a whole round, which is the same in any larger cluster.
func BenchmarkProbes(b *testing.B) {
	const figure, window = "idle CPU", 24 * time.Second // Three rounds.
	c := lab.New(b)
	on, off := c.AddNodes(4)[0], c.AddNode(lab.NodeOptions{Flags: []string{"--peer-probes=off"}})
	time.Sleep(settleTime)
	idle := func(name string, node *lab.Node) Subject {
		return Subject{name, func() Sample {
			return Sample{figure: cpuMillisDuring(b, node.Agent.Pid(), func() { time.Sleep(window) }) / window.Seconds()}
		}}
	}
	Compare(b, 3, idle(Twill, on), idle("without probes", off)).Report(figure, "ms a second")
}
