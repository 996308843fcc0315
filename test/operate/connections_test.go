package operate_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"twill/internal/connections"
	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

func TestConnectionsCoverEveryNodeAndCountOnce(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	nodes := c.AddNodes(2)
	l := newLaptop(t, c, nodes...)
	web := nodes[0].AddPod(lab.PodOptions{Name: "web", Labels: map[string]string{"app": "web"}})
	db := nodes[1].AddPod(lab.PodOptions{Name: "db", Labels: map[string]string{"app": "db"}})
	c.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "closed", "namespace": "default"},
		"spec": {"podSelector": {"matchLabels": {"app": "web"}}}}`)
	db.Serve(5432)
	server := db.Echo(lab.IPv4)
	web.WaitDial("udp", server)
	lab.Eventually(t, func() error {
		_, _ = db.DialWithin(100*time.Millisecond, "tcp", web.Echo(lab.IPv4))
		output, _ := l.twill("connections --denied")
		return containsAll(output, []string{"default/db", "DENIED", "default/closed"})
	})

	var report connections.Report
	output := l.says("connections -o json -n default --pod web", true, "allowed")
	if err := json.Unmarshal([]byte(output), &report); err != nil || len(report.Nodes) != 2 || strings.Count(output, `"protocol": "UDP"`) != 1 {
		t.Errorf("want both nodes, and one row for what both saw; got %v:\n%s", err, output)
	}
	if output := l.says("connections --node node2 --denied", true); strings.Contains(output, "default/closed") {
		t.Errorf("node2 denied nothing:\n%s", output)
	}
	l.says("connections -A --graph -", true, "<svg")
	onTerminal := l.Sh("%s -qec '%s connections --kubeconfig=%s' /dev/null", sandbox.Tool(t, "script"), lab.Binary("kubectl-twill"), l.kubeconfig)
	if !strings.Contains(onTerminal, "1 of 2 nodes\r") || strings.Contains(output, "of 2 nodes") {
		t.Errorf("progress belongs on a terminal, and only there:\n%q", onTerminal)
	}
	stream := web.Stream(server)
	l.says("policy suggest default --for 2s", true, "kind: NetworkPolicy", "app: db", "port: 7")
	stream.Stop()

	// A watch ends on the nodes when its caller does.
	watch := l.Process(lab.Binary("kubectl-twill"), "connections", "--watch", "--port=5432", "--kubeconfig="+l.kubeconfig)
	watch.Start()
	relays := func() string {
		return nodes[0].Sh("grep -las -e '-[-]relay=.*5432' /proc/[0-9]*/cmdline || true")
	}
	lab.Eventually(t, func() error {
		_, _ = web.Dial("tcp", netip.AddrPortFrom(server.Addr(), 5432))
		return containsAll(watch.Log(), []string{"default/web", "5432/TCP"})
	})
	if relays() == "" {
		t.Error("no command runs on the nodes")
	}
	watch.Kill()
	lab.Eventually(t, func() error {
		if left := relays(); left != "" {
			return fmt.Errorf("still running: %s", left)
		}
		return nil
	})

	nodes[1].Agent.Stop()
	l.says("connections --denied", false, "default/closed", "missing: node2 (no twill agent is running")
	l.says("policy explain db web 7", false, "node2: no twill agent is running")
	l.says("policy explain db web 7 --node node1", false, "denied: default/db")
}
