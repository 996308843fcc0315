package lab

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// HealthURL is where a node finds its agent's HTTP endpoints.
const HealthURL = "http://127.0.0.1:8081"

// Software is whose agent or plugins a node runs.
type Software string

// The two kinds of Software.
const (
	Twill   Software = "twill"
	Flannel Software = "flannel"
)

const flannelConflist = `{
  "name": "cbr0",
  "cniVersion": "1.0.0",
  "plugins": [
    {"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}`

// InstallAgent chooses what n.Agent runs from its next start. On Kubernetes,
// twill gets the manifest's arguments, variables and capabilities.
// $TWILL_AGENT_FLAGS adds flags for a whole run, ahead of a test's own.
func (n *Node) InstallAgent(software Software) {
	n.t.Helper()
	agent, manifest := n.Agent, readManifest(n.t)
	agent.Env, agent.capabilities = []string{"NODE_NAME=" + n.Name}, nil
	if n.c.Kube == nil {
		agent.Args = []string{"--ip-masq", "--healthz-port=8081", "--etcd-endpoints=http://" + n.c.controlAddr(etcdPort)}
	} else {
		agent.Args = slices.Concat(manifest.container().Args, []string{"--kubeconfig-file=" + n.Kubeconfig})
	}

	switch software {
	case Twill:
		agent.Path = Binary("twill")
		agent.Args = slices.Concat(agent.Args, strings.Fields(os.Getenv("TWILL_AGENT_FLAGS")), n.c.Options.Flags)
		if n.c.Kube != nil {
			agent.Env, agent.capabilities = append(agent.Env, manifest.env()...), manifest.capabilities(n.t)
		}
	case Flannel:
		agent.Path = PeerBinary("flanneld")
		// Flannel leaves these to whoever prepares the machine.
		n.Sysctl("net/ipv4/ip_forward", "1")
		n.Sysctl("net/ipv6/conf/all/forwarding", "1")
	}
	agent.Args = append(agent.Args, n.options.Flags...)
	agent.Env = append(agent.Env, n.options.Env...)
}

// InstallPlugins replaces the node's CNI plugins and its conflist.
func (n *Node) InstallPlugins(software Software) {
	n.t.Helper()
	names := []string{"flannel", "bridge", "host-local", "portmap"}
	conflist, source := flannelConflist, PeerBinary
	if software == Twill {
		names = append(names, "twill-bridge", "macvlan", "tuning", "loopback")
		conflist, source = readManifest(n.t).conflist, func(string) string { return Binary("twill-cni") }
	}
	n.WriteFile(ConflistPath, conflist)
	n.Must(func() error {
		err := errors.Join(os.RemoveAll(PluginDir), os.Mkdir(PluginDir, 0o755))
		for _, name := range names {
			err = errors.Join(err, os.Symlink(source(name), filepath.Join(PluginDir, name)))
		}
		return err
	})
}

// Twill runs a subcommand of twill on the node, and returns all that it printed.
func (n *Node) Twill(args ...string) (string, error) { return n.Exec(Binary("twill"), args...) }

// agentToken makes the DaemonSet's Pod for this node, and gets it a token as a
// kubelet would. Such a token names the node, and outlives the Node object.
func (n *Node) agentToken() string {
	n.t.Helper()
	ctx, daemonSet := context.Background(), readManifest(n.t).daemonSet
	core := n.c.Kube.CoreV1()
	pod := &corev1.Pod{ObjectMeta: daemonSet.Spec.Template.ObjectMeta, Spec: daemonSet.Spec.Template.Spec}
	pod.GenerateName, pod.Spec.NodeName = daemonSet.Name+"-", n.Name
	pod, err := core.Pods(daemonSet.Namespace).Create(ctx, pod, metav1.CreateOptions{})
	must(n.t, err)
	request, err := core.ServiceAccounts(pod.Namespace).CreateToken(ctx, pod.Spec.ServiceAccountName, &authenticationv1.TokenRequest{
		Spec: authenticationv1.TokenRequestSpec{
			BoundObjectRef:    &authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: pod.Name},
			ExpirationSeconds: new(int64(30 * 24 * 3600)),
		},
	}, metav1.CreateOptions{})
	must(n.t, err)
	return request.Status.Token
}
