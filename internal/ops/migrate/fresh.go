package migrate

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"twill/subnet"
	"twill/subnet/kube"
)

const (
	shippedNamespace = "kube-flannel"
	configMapName    = "kube-flannel-cfg"
	netConfKey       = "net-conf.json"
	cniConfKey       = "cni-conf.json"
)

// otherNetworks names the DaemonSets of other pod networks.
var otherNetworks = []string{
	"antrea-agent", "aws-node", "calico-node", "canal", "cilium", "kindnet", "kube-ovn-cni", "kube-router", "ovnkube-node", "rke2-canal", "weave-net",
}

// installFresh installs twill where no DaemonSet runs Flannel or twill.
func (in *clusterInstall) installFresh(ctx context.Context) error {
	s := &survey{cluster: in.cluster, flannel: shippedTemplate().withImage(in.Image), nodes: names(in.nodes)}
	k3s := in.findK3sFlannel()
	secrets, err := s.checkPullSecrets(ctx)
	if err := errors.Join(err, s.readVersion(ctx), in.checkFresh(ctx, s)); err != nil {
		return err
	}
	config, err := in.freshConfig(ctx, s, k3s)
	if err != nil {
		return err
	}
	if s.config != nil {
		s.checkBackend()
	}
	twill := in.freshTemplate(s, k3s)
	access := in.access(twill.account(), kube.DefaultAnnotationPrefix+"/")
	if !s.canUseAdmissionPolicy() {
		access.admission = nil
	}
	basis, daemonSet, err := in.freshObjects(ctx, twill)
	if err != nil {
		return err
	}
	basis, rest := append(basis, secrets...), slices.Concat(config, access.rights, access.admission)

	in.printLine("cluster:  %s, Kubernetes %s (%s), with %d nodes", in.Server.Host, s.kubernetes, in.distribution.name, len(in.nodes))
	if s.config != nil {
		in.printLine("network:  %s, with the backend %s", s.config.Networks, s.config.BackendType)
	}
	in.printLine("image:    %s", in.Image)
	in.printLine("plan:")
	in.printLine("  add %s", describeAll(slices.Concat(basis, rest, []tree{daemonSet})))
	if k3s != nil {
		in.printLine("  start twill on each node once k3s has restarted there without its own Flannel")
	} else {
		in.printLine("  wait until the agent on each node is ready")
	}
	if err := s.report(); err != nil || in.DryRun {
		return err
	}
	if err := in.api.applyAll(ctx, basis); err != nil {
		return err
	}
	if k3s == nil { // With no network to lose, one node shows that the name is right.
		s.nodes = []string{in.firstReachable()}
	}
	first := twill.trial(s.config, false)
	if k3s != nil && k3s.backend == "wireguard" { // Its Flannel stops whenever k3s does.
		args := []string{BlockClearCommand}
		for _, network := range s.config.Networks {
			args = append(args, network.String())
		}
		first = twill.job(args...)
	}
	err = in.eachNode(ctx, s.nodes, func(node string) (string, error) {
		_, err := in.runOnce(ctx, first, node)
		return "has the image", err
	})
	if err != nil {
		return fmt.Errorf("%w. No agent was started; check --image and --image-pull-secret", err)
	}
	if err := in.startAgents(ctx, k3s, append(rest, daemonSet)); err != nil {
		return fmt.Errorf("%w. Run this again to carry on", err)
	}
	return nil
}

func (in *clusterInstall) startAgents(ctx context.Context, k3s *k3sFlannel, objects []tree) error {
	if err := in.markK3sNodes(ctx, k3s); err != nil {
		return err
	}
	if err := in.api.applyAll(ctx, objects); err != nil {
		return err
	}
	if err := in.findDaemonSet(ctx); err != nil {
		return err
	}
	return in.roll(ctx, func(node string) (string, error) { return "twill is ready", in.replaceAgent(ctx, node, in.hasImage) })
}

// firstReachable names a node whose kubelet reports, though it may lack a network.
func (in *clusterInstall) firstReachable() string {
	i := slices.IndexFunc(in.nodes, func(n node) bool { return n.Status.Conditions.find("Ready").Status != "Unknown" })
	return in.nodes[max(i, 0)].Metadata.Name
}

// checkFresh finds another pod network, and nodes that have no subnet.
func (in *clusterInstall) checkFresh(ctx context.Context, s *survey) error {
	all, err := list[tree](ctx, in.api, "/apis/apps/v1/daemonsets")
	prepare := in.distribution.Prepare
	for _, daemonSet := range all {
		metadata := daemonSet.at("metadata")
		if slices.Contains(otherNetworks, metadata.name()) || (template{daemonSet.at("spec", "template")}).agent() != nil {
			if prepare == "" {
				prepare = "remove it, and its file from /etc/cni/net.d on each node"
			}
			s.refuse("the DaemonSet %s/%s runs a pod network; %s", metadata.text("namespace"), metadata.name(), prepare)
		}
	}
	var without []string
	for _, n := range in.nodes {
		if len(n.Spec.PodCIDRs) == 0 {
			without = append(without, n.Metadata.Name)
		}
	}
	if len(without) > 0 {
		s.refuse("no podCIDR on %s; run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr (kubeadm: --pod-network-cidr)", some(without))
	}
	return err
}

// freshTemplate fits the manifest's template to the distribution and the backend.
func (in *clusterInstall) freshTemplate(s *survey, k3s *k3sFlannel) template {
	t := s.flannel
	t.spec().add("imagePullSecrets", "name", in.pullSecrets()...)
	t.at("metadata", "labels").remove(manifestLabel)
	for volume, path := range map[string]string{"cni-plugin": in.distribution.CNIBinDir, "cni": in.distribution.CNIConfDir} {
		if path != "" {
			t.spec().find("volumes", "name", volume).at("hostPath")["path"] = path
		}
	}
	if k3s != nil {
		k3s.adapt(t)
	}
	return t
}

// freshObjects returns the manifest's objects that a pod needs in order to start, and its DaemonSet.
func (in *clusterInstall) freshObjects(ctx context.Context, twill template) (basis []tree, daemonSet tree, err error) {
	for _, object := range shipped() {
		switch metadata := object.at("metadata"); object.text("kind") {
		case "Namespace":
			metadata["name"] = in.namespace
			// Another namespace that exists keeps its own security level.
			if _, err := get[tree](ctx, in.api, pathOf(object)); apierrors.IsNotFound(err) || in.namespace == shippedNamespace {
				basis = append(basis, object)
			} else if err != nil {
				return nil, nil, err
			}
		case "ServiceAccount", "ConfigMap":
			metadata["namespace"] = in.namespace
			basis = append(basis, object)
		case "DaemonSet":
			metadata["namespace"], object.at("spec")["template"] = in.namespace, twill.tree
			// With another selector, the manifest cannot be applied over it and undo the above.
			object.at("spec", "selector", "matchLabels").remove(manifestLabel)
			daemonSet = object
		}
	}
	return basis, daemonSet, nil
}

func (n node) podCIDRs() (cidrs [2]netip.Prefix) {
	for _, text := range n.Spec.PodCIDRs {
		if cidr, err := netip.ParsePrefix(text); err == nil {
			cidrs[subnet.FamilyOf(cidr.Addr())] = cidr
		}
	}
	return cidrs
}
