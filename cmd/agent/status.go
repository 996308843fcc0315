package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"twill/internal/control"
	"twill/internal/ops/cli"
	"twill/internal/status"
	"twill/subnet"
)

func statusCommand() *cobra.Command {
	var asJSON, all, noPeers bool
	command := &cobra.Command{
		Use:   "status",
		Short: "Show this node's lease, peers, problems and latest repairs",
		Example: `  twill status
  twill status --json | jq '.peers[] | select(.state != "programmed")'
  twill status --cluster`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			s, err := status.Endpoint.Call(command.Context(), status.Request{Peers: !noPeers})
			if errors.Is(err, control.ErrNoAgent) {
				return fmt.Errorf("%w; `twill doctor` checks what it can without one", err)
			} else if err != nil {
				return err
			}
			if asJSON {
				s.Rows = nil // They say for people what the sections say.
			}
			return cli.Print(command.OutOrStdout(), s, asJSON, func(w io.Writer, s status.Status) { s.Print(w, all) })
		},
	}
	cli.BindJSON(command.Flags(), &asJSON)
	command.Flags().BoolVar(&noPeers, "no-peers", false, "leave out the list of peers")
	command.Flags().String("subnet-file", subnet.DefaultEnvPath, "the agent's subnet `file`, on a host with several")
	command.Flags().BoolVar(&all, "all", false, "list every peer, problem and repair")
	return command
}
