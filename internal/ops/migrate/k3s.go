package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"twill/subnet/kube"
)

// k3s runs Flannel inside its own process, so a node can change over only when
// k3s restarts. k3sLabel holds each node's progress, and is gone at the end.
const (
	k3sLabel = "twill/k3s-takeover"
	// k3sWaiting keeps twill's pod off the node.
	k3sWaiting, k3sRestarted = "waiting", "restarted"
)

// k3sFlannel describes the Flannel inside k3s.
type k3sFlannel struct {
	// nodes are those on which it has run.
	nodes   []string
	backend string
	// server holds the arguments of all the servers.
	server kube.Args
}

// findK3sFlannel returns nil unless k3s's own Flannel has run on some node.
func (in *clusterInstall) findK3sFlannel() *k3sFlannel {
	found := new(k3sFlannel)
	for _, n := range in.nodes {
		if backend := n.Metadata.Annotations[kube.DefaultAnnotationPrefix+"/backend-type"]; backend != "" {
			found.nodes, found.backend = append(found.nodes, n.Metadata.Name), backend
		}
		if args := n.k3sArgs(); slices.Contains(args, "server") {
			found.server = append(found.server, args...)
		}
	}
	if in.distribution.name != "k3s" || len(found.nodes) == 0 {
		return nil
	}
	return found
}

func (n node) k3sArgs() kube.Args {
	const key = "k3s.io/node-args"
	return kube.NodeArgs(key, n.Metadata.Annotations[key])
}

func (k *k3sFlannel) has(flag string) bool { return strings.Contains(k.server.Value(flag), "true") }

// netConf returns what k3s gives its Flannel, without the networks.
func (k *k3sFlannel) netConf(s *survey) tree {
	backend := tree{"Type": k.backend}
	switch {
	case k.server.Value("flannel-conf") != "":
		s.refuse("k3s gives Flannel a configuration of yours; pass the same file with --net-conf")
	case k.backend == "wireguard": // wireguard-native
		backend["PersistentKeepaliveInterval"] = 25
	case k.backend != "vxlan" && k.backend != "host-gw":
		s.refuse("k3s runs Flannel's backend %s, which depends on programs on the host; change to vxlan, host-gw or wireguard-native first", k.backend)
	}
	return tree{"Backend": backend, "MasqueradeIPv6": k.has("flannel-ipv6-masq")}
}

// check holds the survey's configuration, whoever wrote it, against what k3s runs.
func (k *k3sFlannel) check(s *survey) {
	if s.config.BackendType != k.backend {
		s.refuse("%s means the backend %s, but k3s runs %s; set Backend.Type to that, and change it after the takeover", s.config.Source, s.config.BackendType, k.backend)
	}
	if k.server.Value("flannel-cni-conf") != "" {
		s.note("k3s uses a conflist of yours; put it in the ConfigMap %s as cni-conf.json before you restart a node", configMapName)
	}
}

// adapt keeps twill off the nodes that have not restarted, and has it drop only what k3s did.
func (k *k3sFlannel) adapt(t template) {
	term := tree{"matchExpressions": []tree{{"key": k3sLabel, "operator": "NotIn", "values": []string{k3sWaiting}}}}
	t.spec().ensure("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")["nodeSelectorTerms"] = []tree{term}
	t.agent().add("env", "name", tree{"name": filterVariable, "value": "audit"})
	if k.has("disable-network-policy") {
		t.agent().add("env", "name", tree{"name": policyVariable, "value": "audit"})
	}
}

func (in *clusterInstall) markK3sNodes(ctx context.Context, k3s *k3sFlannel) error {
	if k3s == nil {
		return nil
	}
	for _, name := range k3s.nodes {
		if err := in.setK3sLabel(ctx, name, k3sWaiting); err != nil {
			return err
		}
	}
	return nil
}

// setK3sLabel sets the label or, with "", removes it.
func (in *clusterInstall) setK3sLabel(ctx context.Context, node, value string) error {
	labels := tree{k3sLabel: value}
	if value == "" {
		labels[k3sLabel] = nil
	}
	return in.api.Patch(types.MergePatchType).AbsPath("/api/v1/nodes", node).Body(tree{"metadata": tree{"labels": labels}}.bytes()).Do(ctx).Error()
}

// restarted reports whether k3s has restarted without Flannel. Its runtime then
// looks in the usual CNI folders, which are empty, and the kubelet says so.
func (n node) restarted() bool {
	ready := n.Status.Conditions.find("Ready")
	return n.Metadata.Labels[k3sLabel] == k3sRestarted || n.k3sArgs().Value("flannel-backend") == "none" ||
		ready.Status == "False" && strings.Contains(ready.Message, "NetworkPluginNotReady")
}

// followK3sRestarts starts twill on each marked node as soon as it has restarted.
func (in *clusterInstall) followK3sRestarts(ctx context.Context) error {
	for done := 0; ; done++ {
		var left []node
		announced := done > 0
		err := in.await(ctx, func() (err error) {
			if left, err = list[node](ctx, in.api, "/api/v1/nodes", "labelSelector", k3sLabel); err != nil || len(left) == 0 {
				return err
			}
			if !announced {
				announced = true
				in.printK3sSteps()
			}
			if !slices.ContainsFunc(left, node.restarted) {
				return errors.New("k3s has not restarted without its Flannel on " + some(names(left)))
			}
			return nil
		})
		if err != nil || len(left) == 0 {
			if done > 0 && err == nil {
				in.printEnforcement(in.template())
			}
			return err
		}
		name := left[slices.IndexFunc(left, node.restarted)].Metadata.Name
		if err := in.takeOverK3sNode(ctx, name); err != nil {
			return fmt.Errorf("stopped at %s: %w", name, err)
		}
		in.printLine("[%d/%d] %s: twill is ready, and the rules of k3s's policy controller are gone", done+1, done+len(left), name)
	}
}

func (in *clusterInstall) printK3sSteps() {
	in.printLine("Leave this running. Add these lines to /etc/rancher/k3s/config.yaml on every server:")
	in.printLine("  flannel-backend: none")
	in.printLine("  disable-network-policy: true")
	in.printLine("Then restart k3s on the servers, and k3s-agent on the other nodes, one at a time. Pods keep running.")
}

func (in *clusterInstall) takeOverK3sNode(ctx context.Context, node string) error {
	if err := in.setK3sLabel(ctx, node, k3sRestarted); err != nil {
		return err
	}
	if err := in.replaceAgent(ctx, node, in.hasImage); err != nil {
		return err
	}
	// Only now, so that policies hold throughout.
	if _, err := in.runOnce(ctx, in.template().job(RemoveKubeRouterCommand), node); err != nil {
		return err
	}
	return in.setK3sLabel(ctx, node, "")
}

func names(nodes []node) (names []string) {
	for _, n := range nodes {
		names = append(names, n.Metadata.Name)
	}
	return names
}
