package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"twill/internal/control"
	"twill/internal/status"
)

func statusCommand() *cobra.Command {
	var asJSON, all bool
	command := &cobra.Command{
		Use:   "status",
		Short: "Show this node's lease, peers, problems and latest repairs",
		Example: `  twill status
  twill status --json | jq '.peers[] | select(.state != "programmed")'
  kubectl -n kube-flannel exec ds/kube-flannel-ds -- twill status`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			s, err := status.Endpoint.Call(command.Context(), status.Request{Peers: true})
			if errors.Is(err, control.ErrNoAgent) {
				return fmt.Errorf("%w; `twill doctor` checks what it can without one", err)
			} else if err != nil {
				return err
			}
			if asJSON {
				s.Rows = nil // They say for people what the sections say.
			}
			return printAnswer(command.OutOrStdout(), s, asJSON, func(w io.Writer, s status.Status) { s.Print(w, all) })
		},
	}
	command.Flags().BoolVar(&asJSON, "json", false, "print everything, as JSON")
	command.Flags().BoolVar(&all, "all", false, "list every peer, problem and repair")
	return command
}
