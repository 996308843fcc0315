package main

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/client-go/tools/clientcmd"

	"twill/internal/ops/migrate"
)

// clusterFlags are those of the commands that change a whole cluster.
type clusterFlags struct {
	migrate.Options
	kubeconfig, context string
}

func (f *clusterFlags) bind(flags *pflag.FlagSet) {
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "an administrator's kubeconfig `file` (default: kubectl's)")
	flags.StringVar(&f.context, "context", "", "the `name` of the kubeconfig's context (default: its current one)")
	flags.StringVarP(&f.Namespace, "namespace", "n", "", "the `namespace` of the DaemonSet (default: wherever it is)")
	flags.DurationVar(&f.Timeout, "timeout", 5*time.Minute, "how long to wait for one node")
}

func (f *clusterFlags) load(command *cobra.Command) (err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = f.kubeconfig
	f.Server, err = clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: f.context}).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return errors.New("there is no kubeconfig; name one with --kubeconfig or KUBECONFIG")
	} else if err != nil {
		return fmt.Errorf("%w; check --kubeconfig and --context", err)
	}
	f.Out, f.ReadFlags = command.OutOrStdout(), readAgentFlags
	return nil
}

func migrateCommand() *cobra.Command {
	var (
		cluster clusterFlags
		back    bool
	)
	command := &cobra.Command{
		Use:   "migrate",
		Short: "Replace a running Flannel with twill, or go back",
		Long: `Replace a running Flannel with twill, one node at a time, with no pod restarted.

It checks first and shows its plan, and stops at the first node that does not
turn ready. Run it again to carry on, or with --back to return to Flannel.`,
		Example: `  twill migrate --image registry.example.com/twill:v0.1.0 --dry-run
  twill migrate --image registry.example.com/twill:v0.1.0
  twill migrate --back`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if cluster.HealthPort == 0 {
				return errors.New("--healthz-port cannot be 0: the probe is what tells that a node is ready")
			}
			if err := cluster.load(command); err != nil {
				return err
			}
			if back {
				return migrate.Back(command.Context(), cluster.Options)
			}
			return migrate.Takeover(command.Context(), cluster.Options)
		},
	}
	flags := command.Flags()
	flags.SortFlags = false
	flags.StringVar(&cluster.Image, "image", "", "the `name` of twill's image (default: the one in use, or that of the last run)")
	flags.BoolVar(&cluster.DryRun, "dry-run", false, "only check, and show the plan")
	flags.BoolVar(&back, "back", false, "return to Flannel")
	flags.Uint16Var(&cluster.HealthPort, "healthz-port", 8081, "the `port` for the agent's probes, if Flannel's flags name none")
	cluster.bind(flags)
	return command
}

// readAgentFlags reads a container's arguments and variables as the agent would.
func readAgentFlags(args []string, env map[string]string) (map[string]string, error) {
	command, values := agentCommand(), map[string]string{}
	flags := command.Flags()
	set := func(flag *pflag.Flag, value string) error {
		values[flag.Name] = value
		if strings.Contains(value, "$(") { // The kubelet fills it in.
			return nil
		}
		err := flags.Set(flag.Name, value)
		if flag.Value.Type() == "bool" {
			values[flag.Name] = flag.Value.String()
		}
		return err
	}
	var errs error
	flags.VisitAll(func(flag *pflag.Flag) {
		values[flag.Name] = flag.DefValue
		if value := env[envPrefix+strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))]; value != "" {
			errs = errors.Join(errs, explainValue(set(flag, value)))
		}
	})
	if err := flags.ParseAll(doubleDashes(flags, args), set); err != nil {
		return nil, explainFlagError(command, err)
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("%q is not a flag; remove it", flags.Arg(0))
	}
	return values, errs
}
