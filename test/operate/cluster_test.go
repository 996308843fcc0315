package operate_test

import (
	"archive/tar"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/status"
)

// A laptop is a machine that is no node, with an administrator's kubeconfig.
type laptop struct {
	*lab.Host
	t          *testing.T
	kubeconfig string
	// program is kubectl-twill, unless the test is of how twill hands over to it.
	program string
}

// newLaptop also has the nodes answer exec, as their kubelets would.
func newLaptop(t *testing.T, c *lab.Cluster, nodes ...*lab.Node) laptop {
	for _, n := range nodes {
		n.ServeExec()
	}
	host := lab.NewHost(t, "laptop", sandbox.NewHost(t))
	c.Underlay.Connect(host)
	return laptop{host, t, c.API.Kubeconfig, "kubectl-twill"}
}

func (l laptop) twill(command string) (string, error) {
	return l.Exec("env", append([]string{"KUBECONFIG=" + l.kubeconfig, lab.Binary(l.program)}, strings.Fields(command)...)...)
}

// says waits until a command succeeds, or fails, with all the words.
func (l laptop) says(command string, succeeds bool, words ...string) (output string) {
	l.t.Helper()
	lab.Eventually(l.t, func() (err error) {
		if output, err = l.twill(command); (err == nil) != succeeds {
			return fmt.Errorf("twill %s: want success to be %t:\n%s", command, succeeds, output)
		}
		return containsAll(strings.Join(strings.Fields(output), " "), words)
	})
	return output
}

func TestALaptopSeesEveryNode(t *testing.T) {
	p := newPair(t)
	l := newLaptop(t, p.Cluster, p.a, p.b)
	l.program = "twill"
	l.says("status", true, "Nodes: 2 ready, 0 not ready, 0 with no answer", "backend vxlan with pod MTU 1450 (2)", "pods 2")
	l.says("status --node node2", true, "node2 is ready", "lease 10.244.2.0/24")
	l.says("status --node nod2", false, `no Linux node "nod2"; the nearest is node2`)
	l.says("doctor", true, "ok kernel on 2 of 2 nodes", "ok peers on 2 of 2 nodes")
	var answers []struct {
		Node   string
		Answer status.Status
	}
	if err := json.Unmarshal([]byte(l.says("status -o json", true)), &answers); err != nil || len(answers) != 2 ||
		answers[1].Answer.Node != "node2" || answers[1].Answer.Peers != nil || answers[1].Answer.PeerCounts[status.Programmed] != 1 {
		t.Errorf("got %+v, %v", answers, err)
	}

	plugin := l.Sh("PATH=%s KUBECONFIG=%s %s twill status", filepath.Dir(lab.Binary("kubectl-twill")), l.kubeconfig, sandbox.Tool(t, "kubectl"))
	onNode, _ := p.a.Twill("status", "--cluster", "--kubeconfig", l.kubeconfig)
	if !strings.Contains(plugin, "Nodes: 2 ready") || !strings.Contains(onNode, "Nodes: 2 ready") {
		t.Errorf("as kubectl's plugin:\n%s\non a node:\n%s", plugin, onNode)
	}
	laptop{l.Host, t, "/nowhere", l.program}.says("doctor", false, "no twill agent has run on this machine, and there is no kubeconfig")

	p.API.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "closed", "namespace": "default"}, "spec": {"podSelector": {}}}`)
	l.says("policy status", true, "enforce, active, 1 policies (2)", "default/pod1 node1", "default/pod2 node2", "closed")
	if output := l.says("policy status -n other", true); strings.Contains(output, "pod1") {
		t.Errorf("another namespace has:\n%s", output)
	}
	p.b.Sh("nft 'table inet other { chain c { type filter hook forward priority 0; policy drop; }; }'")
	l.says("doctor", false, "FAULT firewall node2: the policy of chain c", "ok kernel")
	l.says("doctor --node node2", false, "FAULT firewall the policy of chain c")
}

func TestNodesThatDoNotAnswerAreNamedAndDelayNoOther(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	well, stopped := c.AddNode(), c.AddNodes(3, lab.NodeOptions{Stopped: true})
	l := newLaptop(t, c, well, stopped[0])
	stopped[0].Sh("mkdir -p /run/flannel/twill")
	stopped[1].ServeKubelet(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	lost := stopped[2].Object()
	lost.Status.Conditions[0].Status = corev1.ConditionUnknown
	_, lostErr := c.Kube.CoreV1().Nodes().UpdateStatus(t.Context(), lost, metav1.UpdateOptions{})
	_, bareErr := c.Kube.CoreV1().Nodes().Create(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "bare"}}, metav1.CreateOptions{})
	if err := errors.Join(lostErr, bareErr); err != nil {
		t.Fatal(err)
	}
	l.says("status --timeout 4s", false, "1 ready, 0 not ready, 4 with no answer", "node2: no twill agent is running",
		"node3: no answer within 4s", "node4: its kubelet has stopped reporting", "bare: it has no agent's pod")
}

func TestTheClusterIsAskedWithTheCallersRights(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	l := newLaptop(t, c, c.AddNode())
	grant := func(name, rule string) {
		c.API.Apply(fmt.Sprintf(`{"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": %q}, "rules": [%s]}`, name, rule))
		c.API.Apply(fmt.Sprintf(`{"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": %[1]q},
			"roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": %[1]q}, "subjects": [{"kind": "User", "name": "oncall"}]}`, name))
	}
	l.says("status --as oncall", false, `"oncall" cannot list resource "nodes"`)
	grant("look", `{"apiGroups": [""], "resources": ["nodes", "pods"], "verbs": ["list"]}`)
	l.says("status --as oncall", false, `cannot create resource "pods/exec"`)
	grant("exec", `{"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create"]}`)
	l.says("status --as oncall", true, "1 ready")
}

// unpack returns an archive's files by name, with those of the archives inside it.
func unpack(t *testing.T, archive string) map[string]string {
	t.Helper()
	decompressed, err := gzip.NewReader(strings.NewReader(archive))
	if err != nil {
		t.Fatalf("%v: %.200q", err, archive)
	}
	files := map[string]string{}
	for reader := tar.NewReader(decompressed); ; {
		header, err := reader.Next()
		if err != nil {
			return files
		}
		content, _ := io.ReadAll(reader)
		name, isArchive := strings.CutSuffix(filepath.Base(header.Name), ".tar.gz")
		if !isArchive {
			files[name] = string(content)
			continue
		}
		for inner, content := range unpack(t, string(content)) {
			files[name+"/"+inner] = content
		}
	}
}

func TestABundleHasTheFactsAndNothingShowsASecret(t *testing.T) {
	t.Parallel()
	const secret = "s3cr3ts3cr3ts3cr3ts3cr3ts3cr3ts3cr3ts3cr3t0="
	// Where the kernel lacks WireGuard, the errors must keep the secret too.
	c := lab.New(t, lab.Options{Backend: fmt.Sprintf(`{"Type": "wireguard", "PSK": %q}`, secret)})
	n := c.AddNode(lab.NodeOptions{Stopped: true, Flags: []string{"-v=9", "--etcd-password=" + secret}})
	n.WriteFile("/etc/cni/net.d/99-other.conf", fmt.Sprintf(`{"type": "other", "token": %q}`, secret))
	n.Agent.Launch()
	prints(t, n, "status", "backend wireguard")
	l, path := newLaptop(t, c, n), filepath.Join(t.TempDir(), "report.tar.gz")
	l.says("doctor --bundle="+path, true, "Wrote "+path)

	files := unpack(t, readFile(t, path))
	for name, want := range map[string]string{
		"status.json": `"backend": "wireguard"`, "doctor.json": `"check": "kernel"`, "node1.log": "starting twill",
		"node1/status.json": `"node": "node1"`, "node1/addresses.txt": "192.168.50.11", "node1/nftables.txt": "table inet twill",
	} {
		if !strings.Contains(files[name], want) {
			t.Errorf("%s lacks %q:\n%s", name, want, files[name])
		}
	}
	metrics, err := n.Get(lab.HealthURL + "/metrics")
	if err != nil {
		t.Fatal(err)
	}
	files["the metrics"], files["the log"], files["twill status"] = metrics, n.Agent.Log(), prints(t, n, "status")
	files["twill doctor"], _ = n.Twill("doctor")
	key := strings.TrimSpace(n.Sh("cat /var/lib/twill/wgkey"))
	for name, content := range files {
		for _, hidden := range []string{secret, key, c.API.Config.BearerToken} {
			if strings.Contains(content, hidden) {
				t.Errorf("%s holds a secret", name)
			}
		}
	}
}
