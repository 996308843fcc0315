package bench

import (
	"bytes"
	"errors"
	"net"
	"net/http"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"

	"twill/internal/lab"
)

const figureOwnCPU = "of that, outside the kernel"

// BenchmarkScaleFromMemory goes to ten times what Kubernetes supports, with
// Nodes served from memory, to show how the cost of a start grows.
func BenchmarkScaleFromMemory(b *testing.B) {
	const small, large = "5,000 peers", "50,000 peers"
	results := Compare(b, 1, Subject{small, startFromMemory(b, 5000)}, Subject{large, startFromMemory(b, 50000)})
	// Linear is 10×; the rest is for noise. The kernel's share is not linear: it
	// compares each new IPv4 route with every other on the same device.
	linear := AtMost(15, small).For(large)
	results.Report(figureStart, "ms")
	results.Report(figureStartCPU, "ms", linear)
	results.Report(figureOwnCPU, "ms", linear)
	results.Report(figureStartMemory, "MiB", linear)
}

func startFromMemory(b *testing.B, size int) func() Sample {
	c := lab.New(b, wideCluster)
	node := c.AddNode()
	node.Agent.Kill()
	list := corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}, Items: []corev1.Node{*node.Object()}}
	for i := range size {
		list.Items = append(list.Items, *barePeer(c, i))
	}
	node.Agent.Args = append(node.Agent.Args, "--kubeconfig-file=", "--kube-api-url="+serveList(b, c.Outside, &list))
	return func() Sample {
		defer node.Agent.Kill()
		sample := launchAmong(b, node, size)
		sample[figureOwnCPU] = statMillis(b, node.Agent.Pid(), userTime)
		return sample
	}
}

// serveList plays an API server that holds only these Nodes, which never change.
func serveList(b *testing.B, host *lab.Host, list *corev1.NodeList) (url string) {
	var nodes, empty bytes.Buffer
	encoder := protobuf.NewSerializer(nil, nil)
	stopOn(b, errors.Join(encoder.Encode(list, &nodes), encoder.Encode(&metav1.List{ListMeta: list.ListMeta}, &empty)))
	var listener net.Listener
	host.Must(func() (err error) {
		listener, err = net.Listen("tcp", host.IP(lab.IPv4).String()+":0")
		return err
	})
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("watch") {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
			return
		}
		wire := &empty
		if r.URL.Path == "/api/v1/nodes" {
			wire = &nodes
		}
		_, _ = w.Write(wire.Bytes()) // An agent that misses it gets no routes.
	})}
	go func() { _ = server.Serve(listener) }()
	b.Cleanup(func() { _ = server.Close() })
	return "http://" + listener.Addr().String()
}
