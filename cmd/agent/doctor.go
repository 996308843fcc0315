package main

import (
	"cmp"
	"errors"

	"github.com/spf13/cobra"

	"twill/backend/catalog"
	"twill/internal/cnistate"
	"twill/internal/finding"
	"twill/internal/ops/bundle"
	"twill/internal/ops/cli"
	"twill/internal/ops/doctor"
	"twill/subnet"
)

func doctorCommand() *cobra.Command {
	var (
		options    = doctor.Options{Subsystems: append(subsystems(), catalog.Subsystems()...)}
		query      cli.QueryFlags
		asJSON     bool
		bundlePath string
	)
	command := &cobra.Command{
		Use:   "doctor [SOURCE DEST [PORT]]",
		Short: "Find what is wrong with this node's network, or with one connection",
		Long: `Find what is wrong with this node's network, or with one connection.

With no arguments it checks the node, and pings its peers through the overlay.
Otherwise it follows one connection through the kernel's tables, and marks the
step that fails. The exit status is 0 only if it finds no fault.

` + cli.QueryHelp,
		Example: `  twill doctor
  twill doctor 10.244.1.5 10.244.2.7 5432
  twill doctor --cluster shop/web-0 shop/db
  twill doctor --bundle`,
		Args: cli.NoneOrQuery,
		RunE: func(command *cobra.Command, args []string) error {
			var report finding.Report
			ctx, err := command.Context(), readEnvironment(command.Flags())
			switch {
			case err != nil:
			case bundlePath != "" && len(args) > 0:
				return errors.New("--bundle is of the whole node; leave out the connection")
			case bundlePath != "":
				files, err := doctor.Collect(ctx, options)
				if err != nil {
					return err
				}
				return files.Save(bundlePath, command.OutOrStdout())
			case query.Plan != nil:
				report, err = doctor.TracePart(ctx, options, *query.Plan)
			case len(args) > 0:
				report, err = doctor.Trace(ctx, options, cli.Query(args, query.Namespace))
			default:
				report, err = doctor.Examine(ctx, options)
			}
			if err != nil {
				return err
			}
			return cmp.Or(cli.Print(command.OutOrStdout(), report, asJSON, finding.Print), report.Err())
		},
	}
	flags := command.Flags()
	cli.BindJSON(flags, &asJSON)
	query.Bind(flags)
	bundle.Bind(flags, &bundlePath)
	flags.IntVar(&options.MaxPeers, "peers", 256, "ping at most this `many` peers, picked at random")
	flags.StringVar(&options.SubnetFile, "subnet-file", subnet.DefaultEnvPath, "the agent's subnet `file`")
	flags.StringVar(&options.CNIConfDir, "cni-conf-dir", cnistate.DefaultConfDir, "the runtime's `folder` of CNI configurations")
	flags.StringVar(&options.CNIBinDir, "cni-bin-dir", cnistate.DefaultBinDir, "the runtime's `folder` of CNI plugins")
	return command
}
