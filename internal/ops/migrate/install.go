package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/google/go-containerregistry/pkg/name"
)

// InstallOptions are the settings of Install.
type InstallOptions struct {
	Options
	// Distribution names a profile. Empty is to detect it.
	Distribution string
	// NetConf is the path of a net-conf.json, for a cluster that has none.
	NetConf string
	// SkipTraffic leaves out the test of traffic at the end.
	SkipTraffic bool
}

// A clusterInstall is one run of Install.
type clusterInstall struct {
	*cluster
	options      InstallOptions
	nodes        []node
	distribution distribution
}

// Install looks at the cluster, and installs twill, takes over from Flannel, or
// upgrades twill. It ends with a test of traffic between nodes.
func Install(ctx context.Context, options InstallOptions) error {
	c, err := open(ctx, options.Options)
	if err != nil && !errors.Is(err, errNoDaemonSet) {
		return err
	}
	if c.Image = c.image(); c.Image == "" {
		return errNoImage
	}
	if err := checkImage(c.Image); err != nil {
		return err
	}
	in := &clusterInstall{cluster: c, options: options}
	if in.nodes, err = list[node](ctx, c.api, "/api/v1/nodes", "labelSelector", "kubernetes.io/os=linux"); err != nil {
		return err
	}
	if len(in.nodes) == 0 {
		return errors.New("the cluster has no Linux node; check the kubeconfig's context")
	}
	if in.distribution, err = findDistribution(options.Distribution, in.nodes); err != nil {
		return err
	}
	if err := in.change(ctx); err != nil || c.DryRun {
		return err
	}
	if err := in.followK3sRestarts(ctx); err != nil {
		return fmt.Errorf("%w. Run this again to carry on", err)
	}
	if options.SkipTraffic {
		return nil
	}
	if err := in.checkTraffic(ctx); err != nil {
		return fmt.Errorf("twill is installed, but the test of traffic failed: %w. Run `twill doctor` on those nodes", err)
	}
	c.printLine("twill is installed, and pods reach each other.")
	return nil
}

// change does whichever of the three the cluster needs.
func (in *clusterInstall) change(ctx context.Context) error {
	if in.daemonSet == nil {
		in.namespace, in.name = cmp.Or(in.Namespace, shippedNamespace), shippedObject("DaemonSet").at("metadata").name()
		return in.installFresh(ctx)
	}
	if err := in.refuseManaged(); err != nil {
		return err
	}
	if err := in.refuseOtherNetConf(ctx); err != nil {
		return err
	}
	talos := in.distribution.name == "talos"
	if talos && !in.template().runsTwill() {
		in.printLine("note: `talosctl upgrade-k8s` brings Flannel back unless you %s", in.distribution.Prepare)
	}
	if err := in.replaceAgents(ctx); err != nil || in.DryRun || !talos {
		return err
	}
	return in.leaveTalosInventory(ctx)
}

var errNoImage = errors.New("name twill's image with --image; `make push` builds one")

func checkImage(image string) error {
	if _, err := name.ParseReference(image); err != nil {
		return fmt.Errorf("--image: %q is not an image's name; write it in lower case, like registry.example.com/twill:v0.1.0", image)
	}
	return nil
}
