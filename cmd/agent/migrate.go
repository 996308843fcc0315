package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/ops/cli"
	"twill/internal/ops/migrate"
)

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
	flags.BoolVar(&back, "back", false, "return to Flannel")
	cluster.bind(flags, cluster.rollout)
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
			errs = errors.Join(errs, cli.ExplainValue(set(flag, value)))
		}
	})
	if err := flags.ParseAll(doubleDashes(flags, args), set); err != nil {
		return nil, cli.ExplainFlagError(command, err)
	}
	if flags.NArg() > 0 {
		return nil, fmt.Errorf("%q is not a flag; remove it", flags.Arg(0))
	}
	return values, errs
}
