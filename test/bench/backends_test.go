package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

// emulatedVar tells the copy of this program in a virtual machine that it is there.
const emulatedVar = "TWILL_BENCH_EMULATED"

// BenchmarkBackends measures pod-to-pod throughput on this kernel.
func BenchmarkBackends(b *testing.B) {
	compareBackends(b, 5, "host-gw", "vxlan", "udp")
}

// BenchmarkBackendsEmulated adds the backends whose modules this kernel may
// lack. Its figures compare only with each other.
func BenchmarkBackendsEmulated(b *testing.B) {
	if os.Getenv(emulatedVar) != "" {
		lab.Patience *= 4
		compareBackends(b, 3, "host-gw", "vxlan", "ipip", "gre", "wireguard")
		return
	}
	self, err := os.Executable()
	if err != nil {
		b.Fatal(err)
	}
	env := slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, sandbox.StageVar+"=") })
	guest := vm.Start(b, vm.Options{Env: append(env, emulatedVar+"=1"), Console: os.Stdout, Command: []string{
		"sh", "-c", `modprobe br_netfilter && exec "$0" -test.run='^$' -test.bench=BackendsEmulated -test.benchtime=1x`, self,
	}})
	if err := guest.Wait(); err != nil {
		b.Fatal(err)
	}
}

func compareBackends(b *testing.B, rounds int, backends ...string) {
	for _, backend := range backends {
		b.Run(backend, func(b *testing.B) {
			subjects := []Subject{backendSubject(b, Twill, backend)}
			if lab.HasFlannel() && backend != "gre" {
				subjects = append(subjects, backendSubject(b, Flannel, backend))
			}
			var targets []Target
			if backend == "udp" {
				targets = append(targets, AtLeast(2, Flannel))
			}
			results := Compare(b, rounds, subjects...)
			results.Report("TCP stream", "Mbit/s", targets...)
			results.Report("64-byte UDP", "thousand/s")
		})
	}
}

// backendSubject makes two nodes, and measures between a pod on each.
func backendSubject(b *testing.B, name, backend string) Subject {
	nodes := lab.New(b, lab.Options{Backend: backend, Flannel: name == Flannel, Etcd: true}).AddNodes(2)
	client, server := nodes[0].AddPod(), nodes[1].AddPod()
	lab.Mesh(b, client, server)
	iperf := sandbox.Tool(b, "iperf3")
	listener := server.Process(iperf, "--server", "--forceflush")
	// received returns the bytes that reach the server in a second.
	received := func(args ...string) float64 {
		listener.Launch()
		defer listener.Kill()
		listener.WaitLog("listening")
		output := client.Run(iperf, append(args, "--json", "--time=2", "--client", server.IP(lab.IPv4).String())...)
		var report struct {
			End struct {
				Received struct{ Bytes, Seconds float64 } `json:"sum_received"`
			}
		}
		if err := json.Unmarshal([]byte(output), &report); err != nil || report.End.Received.Bytes == 0 {
			b.Fatalf("iperf3 measured nothing: %v\n%s", err, output)
		}
		return report.End.Received.Bytes / report.End.Received.Seconds
	}
	const datagram = 64
	return Subject{name, func() Sample {
		return Sample{
			"TCP stream":  received() * 8 / 1e6,
			"64-byte UDP": received("--udp", "--bitrate=0", fmt.Sprint("--length=", datagram)) / datagram / 1e3,
		}
	}}
}
