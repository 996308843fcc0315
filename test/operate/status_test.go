package operate_test

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/status"
)

// prints waits until a command succeeds, and prints all the words.
func prints(t *testing.T, n *lab.Node, command string, words ...string) string {
	t.Helper()
	var output string
	lab.Eventually(t, func() (err error) {
		if output, err = n.Twill(strings.Fields(command)...); err != nil {
			return fmt.Errorf("%w: %s", err, output)
		}
		return containsAll(strings.Join(strings.Fields(output), " "), words)
	})
	return output
}

func TestStatusAndMetricsTellTheSameStory(t *testing.T) {
	p := newPair(t)
	broken := p.AddNode()
	broken.Agent.Stop()
	broken.Patch(`{"metadata": {"annotations": {"flannel.alpha.coreos.com/backend-data": "\u001b[2J"}}}`)
	p.a.Sh("ip route del %s", p.b.PodCIDRs[lab.IPv4])

	text := prints(t, p.a, "status", "node1 is ready", "lease 10.244.1.0/24, 1 of 253 addresses in use", "interface eth0 192.168.50.11, MTU 1500",
		"backend vxlan on UDP port 8472 for 10.244.0.0/16, pod MTU 1450", "policy enforce", "fast path", "1 skipped, 1 programmed",
		"node3 10.244.3.0/24 192.168.50.13 skipped node2 10.244.2.0/24 192.168.50.12 programmed", "route 10.244.2.0/24 via 10.244.2.0 dev flannel.1 onlink: missing")
	if strings.Index(text, "Problems") > strings.Index(text, "lease") || strings.Contains(text, "\x1b") {
		t.Errorf("problems must come first, and as plain text:\n%q", text)
	}
	var s status.Status
	if err := json.Unmarshal([]byte(prints(t, p.a, "status --json")), &s); err != nil || len(s.Peers) != 2 || s.Peers[0].Problem == "" {
		t.Errorf("got %+v, %v", s, err)
	}

	metrics, err := p.a.Get(lab.HealthURL + "/metrics")
	if err == nil {
		err = containsAll(metrics, []string{
			"twill_ready 1\n", `twill_peers{state="programmed"} 1`, `twill_peers{state="skipped"} 1`, "twill_problems 1\n", "twill_errors_total 1\n",
			`twill_repairs_by_kind_total{kind="route"} 1`, `twill_addresses_used{family="IPv4"} 1`, "twill_convergence_seconds_count",
		})
	}
	if err != nil || strings.Contains(metrics, "node2") {
		t.Errorf("metrics must name no peer: %v", err)
	}
	rules, err := os.ReadFile("../../deploy/alerts.yml")
	names := regexp.MustCompile(`twill_\w+`).FindAllString(string(rules), -1)
	if err != nil || len(names) == 0 {
		t.Fatalf("no alert rules: %v", err)
	}
	for _, name := range names {
		if !strings.Contains(metrics, "\n"+name) && !strings.HasPrefix(name, "twill_bgp_") {
			t.Errorf("an alert uses %s, which the agent doesn't serve", name)
		}
	}
}

func TestOnlyRootMayAskTheAgent(t *testing.T) {
	t.Parallel()
	n := lab.New(t).AddNode()
	n.Sh("cp %s /run/twill; chmod 755 /run/twill", lab.Binary("twill"))
	if output, err := n.Exec("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "/run/twill", "status"); err == nil || !strings.Contains(output, "only root") {
		t.Errorf("got %v: %s", err, output)
	}
	n.Agent.Stop()
	if output, err := n.Twill("status"); err == nil || !strings.Contains(output, "no twill agent is running") {
		t.Errorf("got %v: %s", err, output)
	}
}

func TestALastingProblemBecomesOneEventAndAHealthyNodeIsSilent(t *testing.T) {
	p := newPair(t)
	p.b.Agent.WaitLog("the fast path is")
	quiet := p.b.Agent.Log()
	p.a.Agent.Signal(unix.SIGSTOP)
	p.a.Sh("ip link del flannel.1; ip link add rival type vxlan id 1 dstport 8472")
	p.a.Agent.Signal(unix.SIGCONT)
	lab.Eventually(t, func() error {
		events, err := p.Kube.CoreV1().Events("default").List(t.Context(), metav1.ListOptions{FieldSelector: "source=twill"})
		if err != nil || len(events.Items) != 1 {
			return fmt.Errorf("want one Event, got %+v (%w)", events, err)
		}
		event := events.Items[0]
		return containsAll(fmt.Sprint(event.InvolvedObject.Kind, "/", event.InvolvedObject.Name, event.Type, event.Message), []string{"Node/node1", "Warning", "another vxlan device"})
	})
	if now := p.b.Agent.Log(); now != quiet {
		t.Errorf("with nothing happening, the agent logged:\n%s", now[len(quiet):])
	}
}

func TestHelpCompletionAndVersion(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Options{Etcd: true}).AddNode(lab.NodeOptions{Stopped: true})
	for _, command := range []string{"", "status", "doctor", "uninstall", "policy explain"} {
		prints(t, n, command+" --help", "Examples:")
	}
	prints(t, n, "version", "twill ", "linux/")
	prints(t, n, "completion bash", "__start_twill")
	prints(t, n, "__complete doc", "doctor")
}
