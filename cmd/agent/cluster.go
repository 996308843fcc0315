package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/ops/kubeconfig"
	"twill/internal/ops/migrate"
)

// clusterFlags are those of the commands that change a whole cluster.
type clusterFlags struct {
	migrate.InstallOptions
	kubeconfig kubeconfig.Flags
	// own holds these flags apart from the command's others.
	own *pflag.FlagSet
}

// bind adds the flags that more declares, and those that find the cluster.
func (f *clusterFlags) bind(flags *pflag.FlagSet, more ...func(*pflag.FlagSet)) {
	f.own = pflag.NewFlagSet("", pflag.ContinueOnError)
	f.own.SortFlags = false
	for _, declare := range more {
		declare(f.own)
	}
	f.own.DurationVar(&f.Timeout, "timeout", 5*time.Minute, "how long to wait for one node")
	f.kubeconfig.Bind(f.own, "the `namespace` of the DaemonSet (default: wherever it is)")
	flags.AddFlagSet(f.own)
}

// rollout declares the flags of the commands that put twill's image in place.
func (f *clusterFlags) rollout(flags *pflag.FlagSet) {
	flags.StringVar(&f.Image, "image", "", "the `name` of twill's image (default: the one in use, or that of the last run)")
	flags.StringSliceVar(&f.PullSecrets, "image-pull-secret", nil, "the `name` of a Secret to pull it with, or NAMESPACE/NAME to copy one; repeatable")
	flags.BoolVar(&f.DryRun, "dry-run", false, "only check, and show the plan")
	flags.Uint16Var(&f.HealthPort, "healthz-port", 8081, "the `port` for the agent's probes, if Flannel's flags name none")
}

// refuseAny fails if any of the flags was given, for a command without --cluster.
func (f *clusterFlags) refuseAny() (err error) {
	f.own.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed && err == nil {
			err = fmt.Errorf("--%s goes with --cluster", flag.Name)
		}
	})
	return err
}

func (f *clusterFlags) load(command *cobra.Command) (err error) {
	if f.HealthPort == 0 && f.own.Changed("healthz-port") {
		return errors.New("--healthz-port cannot be 0: the probe is what tells that a node is ready")
	}
	f.Out, f.ReadFlags, f.Namespace = command.OutOrStdout(), readAgentFlags, f.kubeconfig.Namespace()
	f.Server, err = f.kubeconfig.Config()
	return err
}

// withClusterInstall gives `twill install` its --cluster.
func withClusterInstall(command *cobra.Command) *cobra.Command {
	var (
		cluster    clusterFlags
		everywhere bool
	)
	command.Short = "Install or upgrade twill on a cluster, or its CNI plugin on this node"
	command.Long = `With --cluster, look at the cluster and do what it needs: install twill, take
over from Flannel, or upgrade twill and keep every setting. It checks first and
shows its plan, and ends with a test of traffic between nodes. If it stops, run
it again to carry on.

Without --cluster, install the CNI plugin and its conflist on this node.`
	command.Example = `  twill install --cluster --image registry.example.com/twill:v0.1.0 --dry-run
  twill install --cluster --image registry.example.com/twill:v0.1.0
  sudo twill install`
	flags, onNode := command.Flags(), command.RunE
	var nodeFlags []string
	flags.VisitAll(func(flag *pflag.Flag) { nodeFlags = append(nodeFlags, flag.Name) })
	flags.SortFlags = false
	flags.BoolVar(&everywhere, "cluster", false, "install on every node of a cluster, through its API server")
	cluster.bind(flags, cluster.rollout, func(flags *pflag.FlagSet) {
		flags.StringVar(&cluster.Distribution, "distribution", "", "the `name` of the cluster's distribution (default: detected)")
		flags.StringVar(&cluster.NetConf, "net-conf", "", "a net-conf.json `file` for a new installation (default: VXLAN on the cluster's pod network)")
		flags.BoolVar(&cluster.SkipTraffic, "skip-traffic-test", false, "leave out the test of traffic at the end")
	})
	command.RunE = func(command *cobra.Command, args []string) error {
		if !everywhere {
			if err := cluster.refuseAny(); err != nil {
				return err
			}
			return onNode(command, args)
		}
		for _, name := range nodeFlags {
			if flags.Changed(name) {
				return fmt.Errorf("--%s is for one node, and does not go with --cluster", name)
			}
		}
		if err := cluster.load(command); err != nil {
			return err
		}
		return migrate.Install(command.Context(), cluster.InstallOptions)
	}
	return command
}
