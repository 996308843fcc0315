package bench

import (
	"testing"
	"time"

	"twill/internal/lab"
)

// BenchmarkProbes measures what the peer probes add to an idle agent. Five
// nodes are enough for a whole round, which is the same in any larger cluster.
func BenchmarkProbes(b *testing.B) {
	const figure, window = "idle CPU", 2 * time.Minute // So that each agent collects its garbage once.
	c := lab.New(b)
	on, off := c.AddNodes(4)[0], c.AddNode(lab.NodeOptions{Flags: []string{"--peer-probes=off"}})
	time.Sleep(settleTime)
	var without float64
	with := cpuMillisDuring(b, on.Agent.Pid(), func() {
		without = cpuMillisDuring(b, off.Agent.Pid(), func() { time.Sleep(window) })
	})
	measured := func(name string, millis float64) Subject {
		return Subject{name, func() Sample { return Sample{figure: millis / window.Seconds()} }}
	}
	Compare(b, 1, measured(Twill, with), measured("without probes", without)).Report(figure, "ms a second")
}
