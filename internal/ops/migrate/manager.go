package migrate

import (
	"fmt"
	"strings"
)

// managerMarks holds the label or annotation that each manager puts on what it owns.
var managerMarks = []struct{ key, manager string }{
	{"argocd.argoproj.io/tracking-id", "Argo CD"},
	{"argocd.argoproj.io/instance", "Argo CD"},
	{"helm.toolkit.fluxcd.io/name", "Flux"},
	{"kustomize.toolkit.fluxcd.io/name", "Flux"},
	{"objectset.rio.cattle.io/hash", "Rancher's deploy controller"},
	{"addon.kops.k8s.io/name", "kOps"},
	{"k0s.k0sproject.io/stack", "k0s's manifest deployer"},
}

// manager names the program that would undo a change to an object, other than Helm.
func manager(metadata tree) string {
	for _, mark := range managerMarks {
		if metadata.at("labels").text(mark.key)+metadata.at("annotations").text(mark.key) != "" {
			return mark.manager
		}
	}
	if metadata.at("labels").text("addonmanager.kubernetes.io/mode") == "Reconcile" {
		return "the add-on manager"
	}
	for _, owner := range metadata.list("ownerReferences") {
		return "the " + owner.text("kind") + " " + owner.name()
	}
	return ""
}

// refuseManaged says what to do instead, if something else owns the DaemonSet.
func (in *clusterInstall) refuseManaged() error {
	metadata := in.daemonSet.at("metadata")
	owner, release := manager(metadata), metadata.at("annotations").text(releaseAnnotation)
	switch {
	case strings.HasPrefix(release, "rke2-"):
		owner = "RKE2"
		in.printLine("To replace %s, %s.", release, in.distribution.Prepare)
		in.printLine("Then run this again, and reboot the nodes one at a time. Pods lose their network until their node has rebooted.")
	case owner != "":
		in.printLine("In its source, use twill's chart (deploy/chart) with these values, beside any that it has.")
		in.printLine("Carry over the flags under flannel.args, and net-conf.json under twill.netConf.")
		if err := in.printValues(); err != nil {
			return err
		}
	case release != "":
		owner = "the Helm release " + release
		sets := "twill.image=" + in.Image
		for i, secret := range in.pullSecrets() {
			sets += fmt.Sprintf(" --set 'global.imagePullSecrets[%d].name=%s'", i, secret.name())
		}
		in.printLine("This keeps the release's values:")
		in.printLine("  helm upgrade %s deploy/chart --namespace %s --reset-then-reuse-values --set %s", release, in.namespace, sets)
	default:
		return nil
	}
	return fmt.Errorf("nothing was changed: %s owns %s, so do as shown above", owner, describe(in.daemonSet))
}

// printValues gives what the chart would look up in the cluster, as `helm template` cannot.
func (in *clusterInstall) printValues() error {
	flags, err := in.flags(in.template())
	if err != nil {
		return err
	}
	policy, filter, nodeOpen := "audit", "audit", false
	if in.template().runsTwill() {
		policy, filter, nodeOpen = flags["network-policy"], flags["tunnel-filter"], flags["allow-pod-to-node"] == "true"
	}
	if in.template().hasContainer(netpolContainer) { // The chart has no such container.
		policy, nodeOpen = "enforce", true
	}
	in.printLine("  twill:")
	in.printLine("    image: %q", in.Image)
	in.printLine("    networkPolicy: %q", policy)
	in.printLine("    tunnelFilter: %q", filter)
	if nodeOpen {
		in.printLine("    podToNode: allow")
	}
	if flags["fast-path"] == "off" {
		in.printLine(`    fastPath: "off"`)
	}
	in.printLine("    selector: %s", in.daemonSet.at("spec", "selector", "matchLabels").bytes())
	if secrets := in.pullSecrets(); secrets != nil {
		in.printLine("  global: %s", tree{"imagePullSecrets": secrets}.bytes())
	}
	return nil
}
