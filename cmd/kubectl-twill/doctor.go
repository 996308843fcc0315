package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"twill/internal/finding"
	"twill/internal/ops/bundle"
	"twill/internal/ops/cli"
	"twill/internal/ops/cluster"
)

func doctorCommand(s *session) *cobra.Command {
	var (
		peers      int
		bundlePath string
	)
	command := &cobra.Command{
		Use:   "doctor [SOURCE DEST [PORT]]",
		Short: "Find what is wrong on any node, or with one connection",
		Long: `Find what is wrong on any node, or with one connection.

With no arguments it checks every node. Otherwise it follows one connection
across the nodes at both ends. The exit status is 0 only if it finds no fault.

` + cli.QueryHelp,
		Example: `  kubectl twill doctor
  kubectl twill doctor -n shop web-0 svc/db 5432
  kubectl twill doctor --bundle`,
		Args: cli.NoneOrQuery,
		RunE: func(command *cobra.Command, args []string) error {
			if len(args) > 0 {
				if s.node != "" || bundlePath != "" {
					return errors.New("a connection is followed on the nodes at its ends; leave out --node and --bundle")
				}
				return trace(command, s, args)
			}
			ctx, query := command.Context(), s.query(slowTimeout, "doctor", fmt.Sprint("--peers=", peers), "--json")
			switch err := s.connect(ctx, s.node); {
			case err != nil:
				return err
			case bundlePath != "":
				return s.client.Collect(ctx, s.nodes, query).Save(bundlePath, command.OutOrStdout())
			case s.node != "":
				return s.relay(command, s.nodes[0], slowTimeout, query.Args...)
			}
			answers := cluster.Ask[finding.Report](ctx, s.client, s.nodes, query)
			merged := cluster.MergeReports(answers)
			asText := func(w io.Writer, _ []cluster.Answer[finding.Report]) { finding.Print(w, merged) }
			return cmp.Or(cli.Print(command.OutOrStdout(), answers, s.asJSON, asText), merged.Err())
		},
	}
	command.Flags().IntVar(&peers, "peers", 32, "have each node ping at most this `many` peers, picked at random")
	bundle.Bind(command.Flags(), &bundlePath)
	return command
}

func trace(command *cobra.Command, s *session, args []string) error {
	plan, err := s.resolve(command.Context(), args)
	if err != nil {
		return err
	}
	report, err := s.client.Trace(command.Context(), s.nodes, plan, cmp.Or(s.timeout, slowTimeout))
	if err != nil {
		return err
	}
	return cmp.Or(cli.Print(command.OutOrStdout(), report, s.asJSON, finding.Print), report.Err())
}
