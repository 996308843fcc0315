package bench

import (
	"bytes"
	"errors"
	"net"
	"net/http"
	"net/netip"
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
	// Linear is 10×; the rest is for noise.
	linear := AtMost(15, small).For(large)
	for _, family := range lab.DualStack {
		b.Run(family.String(), func(b *testing.B) {
			results := Compare(b, 1, Subject{small, startFromMemory(b, family, 5000)}, Subject{large, startFromMemory(b, family, 50000)})
			results.Report(figureStart, "ms")
			results.Report(figureStartCPU, "ms", linear)
			results.Report(figureOwnCPU, "ms", linear)
			results.Report(figureStartMemory, "MiB", linear)
		})
	}
}

func startFromMemory(b *testing.B, family lab.Family, size int) func() Sample {
	c := newWideCluster(b, family)
	node := c.AddNode()
	node.Agent.Kill()
	list := corev1.NodeList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}, Items: []corev1.Node{*node.Object()}}
	for i := range size {
		list.Items = append(list.Items, *barePeer(c, i))
	}
	node.Agent.Args = append(node.Agent.Args, "--kubeconfig-file=", "--kube-api-url="+serveList(b, c.Outside, family, &list))
	return func() Sample {
		defer node.Agent.Kill()
		sample := launchAmong(b, node, size)
		sample[figureOwnCPU] = statMillis(b, node.Agent.Pid(), userTime)
		return sample
	}
}

// serveList plays an API server that holds only these Nodes, which never change.
func serveList(b *testing.B, host *lab.Host, family lab.Family, list *corev1.NodeList) (url string) {
	var nodes, empty bytes.Buffer
	encoder := protobuf.NewSerializer(nil, nil)
	stopOn(b, errors.Join(encoder.Encode(list, &nodes), encoder.Encode(&metav1.List{ListMeta: list.ListMeta}, &empty)))
	var listener net.Listener
	host.Must(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(host.IP(family), 0).String())
		return err
	})
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("watch") {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
			return
		}
		wire := &empty
		if r.URL.Path == "/api/v1/nodes" && r.URL.Query().Get("limit") != "1" {
			wire = &nodes
		}
		_, _ = w.Write(wire.Bytes()) // An agent that misses it gets no routes.
	})}
	go func() { _ = server.Serve(listener) }()
	b.Cleanup(func() { _ = server.Close() })
	return "http://" + listener.Addr().String()
}
