package bench

import (
	"errors"
	"net"
	"os"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"twill/internal/lab"
)

// Without Flannel's binaries, the rival is the rest of its chain as Debian packages it.
const (
	referencePlugins  = "reference plugins"
	referenceDir      = "/usr/lib/cni"
	referenceConflist = `{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
		{"type": "bridge", "hairpinMode": true, "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.244.2.0/24"}},
		{"type": "portmap", "capabilities": {"portMappings": true}}]}`
)

// podSubjects returns twill and its rival, each on a node of its own with its
// agent running and one pod already there. Prepare returns a node's round.
func podSubjects(b *testing.B, prepare func(*lab.Node) func() Sample) []Subject {
	b.Helper()
	c := lab.New(b)
	subject := func(name string, n *lab.Node) Subject {
		n.AddPod()
		return Subject{name, prepare(n)}
	}
	subjects := []Subject{subject(Twill, c.AddNode())}
	if lab.HasFlannel() {
		return append(subjects, subject(Flannel, c.AddNode(lab.NodeOptions{Flannel: true})))
	}
	if _, err := os.Stat(referenceDir); err != nil {
		return subjects
	}
	n := c.AddNode()
	n.WriteFile(lab.ConflistPath, referenceConflist)
	n.Must(func() error {
		return errors.Join(os.RemoveAll(lab.PluginDir), os.Symlink(referenceDir, lab.PluginDir))
	})
	return append(subjects, subject(referencePlugins, n))
}

// addAndDel returns a round that starts and ends some pods, 16 at a time, as a runtime would.
func addAndDel(b *testing.B, n *lab.Node, count int, options lab.PodOptions) func() Sample {
	b.Helper()
	pods := make([]*lab.Pod, count)
	for i := range pods {
		pods[i] = n.NewPod(options)
	}
	each := func(call func(*lab.Pod) error) func() {
		return func() {
			var group errgroup.Group
			group.SetLimit(16)
			for _, p := range pods {
				group.Go(func() error { return call(p) })
			}
			if err := group.Wait(); err != nil {
				b.Fatal(err)
			}
		}
	}
	return func() Sample { return Sample{"ADD": Millis(each((*lab.Pod).Add)), "DEL": Millis(each((*lab.Pod).Del))} }
}

func comparePods(b *testing.B, rounds, count int, options lab.PodOptions, addFactor, delFactor float64) {
	b.Helper()
	results := Compare(b, rounds, podSubjects(b, func(n *lab.Node) func() Sample { return addAndDel(b, n, count, options) })...)
	results.Report("ADD", "ms", TimesLess(addFactor, Flannel))
	results.Report("DEL", "ms", TimesLess(delFactor, Flannel))
}

func BenchmarkCNIOnePod(b *testing.B) { comparePods(b, 51, 1, lab.PodOptions{}, 4, 1) }

func BenchmarkCNIOnePodWithAHostPort(b *testing.B) {
	comparePods(b, 31, 1, lab.PodOptions{Ports: []corev1.ContainerPort{{HostPort: 8080, ContainerPort: 80}}}, 8, 2)
}

func BenchmarkCNI110Pods(b *testing.B) { comparePods(b, 5, 110, lab.PodOptions{}, 4, 2.5) }

func BenchmarkCNI250thPod(b *testing.B) {
	const first, last = "second pod", "250th pod"
	c := lab.New(b)
	after := func(name string, others int) Subject {
		n := c.AddNode()
		for range others {
			n.AddPod(lab.PodOptions{Unlisted: true})
		}
		return Subject{name, addAndDel(b, n, 1, lab.PodOptions{})}
	}
	results := Compare(b, 51, after(first, 1), after(last, 249))
	for _, command := range []string{"ADD", "DEL"} {
		results.Report(command, "ms", AtMost(1.2, first).For(last))
	}
}

func BenchmarkCNIUDPHostPortAmong200000Flows(b *testing.B) {
	options := lab.PodOptions{Ports: []corev1.ContainerPort{{HostPort: 5353, ContainerPort: 53, Protocol: corev1.ProtocolUDP}}}
	results := Compare(b, 5, podSubjects(b, func(n *lab.Node) func() Sample {
		n.Sysctl("net/netfilter/nf_conntrack_udp_timeout", "600")
		n.Must(func() error {
			conn, err := net.ListenUDP("udp4", nil)
			if err != nil {
				return err
			}
			for i := 0; i < 200_000 && err == nil; i++ {
				_, err = conn.WriteToUDP(nil, &net.UDPAddr{IP: net.IPv4(127, 1, 0, byte(i>>15)), Port: 1<<15 | i%(1<<15)})
			}
			return errors.Join(err, conn.Close())
		})
		return addAndDel(b, n, 1, options)
	})...)
	results.Report("ADD", "ms", TimesLess(4, Flannel))
}
