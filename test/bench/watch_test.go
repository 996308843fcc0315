package bench

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// BenchmarkWatchClients holds internal/kubeapi against client-go's reflector.
// Each is a small program that keeps the podCIDR and annotations of every Node.
func BenchmarkWatchClients(b *testing.B) {
	const kubeapi, reflector = "kubeapi", "client-go"
	const size, updates = "the program's size", "CPU for 1,000 status updates"
	c := newCrowd(b, largestCluster)
	process := c.nodes[Twill].Agent
	subject := func(name, source string) Subject {
		path := filepath.Join(b.TempDir(), source)
		if out, err := exec.Command("go", "build", "-trimpath", "-ldflags=-s -w", "-o", path, "./watchclients/"+source).CombinedOutput(); err != nil {
			b.Fatalf("build %s: %v\n%s", source, err, out)
		}
		file, err := os.Stat(path)
		stopOn(b, err)
		return Subject{name, func() Sample {
			process.Path, process.Args, process.Env = path, []string{c.API.Kubeconfig}, []string{"GOGC=25"} // As in the agent.
			sample := Sample{size: float64(file.Size()) / (1 << 20)}
			sample[figureServerCPU] = cpuMillisDuring(b, c.API.Pid(), func() {
				process.Launch()
				process.WaitLog(fmt.Sprintln("listed", c.size+len(c.nodes)))
			})
			defer process.Kill()
			if strings.Contains(process.Log(), "not streamed") {
				b.Skip("the API server streams no lists, which needs etcd 3.4.31, 3.5.13 or later")
			}
			sample[figureStartCPU] = cpuMillis(b, process.Pid())
			sample[updates] = cpuMillisDuring(b, process.Pid(), func() {
				c.postStatuses()
				time.Sleep(time.Second)
			})
			sample[figureStartMemory] = peakMemoryMiB(b, process.Pid())
			return sample
		}}
	}
	results := Compare(b, 3, subject(kubeapi, "mirror"), subject(reflector, "reflector"))
	results.Report(size, "MiB")
	results.Report(figureStartMemory, "MiB", AtMost(0.8, reflector).For(kubeapi))
	results.Report(figureStartCPU, "ms", TimesLess(2, reflector).For(kubeapi))
	results.Report(updates, "ms")
	results.Report(figureServerCPU, "ms")
}
