package bench

import (
	"fmt"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"twill/internal/lab"
)

// BenchmarkOutage restarts the API server of 4,800 pods, and changes a label
// before the node can reach it again.
func BenchmarkOutage(b *testing.B) {
	const figure = "a label changed during an outage is enforced"
	c := policyCluster{lab.New(b), b}
	c.populate(4800)
	node := c.AddNode(lab.NodeOptions{Flags: []string{"--network-policy=enforce"}})
	server, client := node.AddPod(appPod(0, 0)), node.AddPod(appPod(0, 2))
	label := func(app int) {
		patch := fmt.Appendf(nil, `{"metadata": {"labels": {"app": "app-%d"}}}`, app)
		_, err := c.Kube.CoreV1().Pods("ns-0").Patch(b.Context(), client.Name, types.MergePatchType, patch, metav1.PatchOptions{})
		stopOn(b, err)
	}
	Compare(b, 3, Subject{Twill, func() Sample {
		lab.Eventually(b, func() error {
			if _, err := client.DialWithin(100*time.Millisecond, "udp", server.Echo(lab.IPv4)); err == nil {
				return fmt.Errorf("%s reaches %s before the change", client, server)
			}
			return nil
		})
		c.API.Cut()
		c.API.Kill()
		c.API.Start()
		label(1) // App 0 admits app 1.
		defer label(2)
		return Sample{figure: Millis(func() {
			c.API.Restore()
			c.waitEcho(client, server)
		})}
	}}).Report(figure, "ms", Under(5000))
}
