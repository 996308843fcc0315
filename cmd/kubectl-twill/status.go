package main

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"twill/internal/ops/cluster"
)

func statusCommand(s *session) *cobra.Command {
	var all bool
	command := &cobra.Command{
		Use:   "status",
		Short: "Show which nodes are ready, and every node's problems",
		Example: `  kubectl twill status
  kubectl twill status --node worker-3`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := s.connect(command.Context(), s.node); err != nil {
				return err
			}
			if s.node != "" {
				return s.relay(command, s.nodes[0], quickTimeout, "status", fmt.Sprint("--all=", all))
			}
			return printAll(command, s, s.query(quickTimeout, cluster.StatusArgs...), func(w io.Writer, answers []cluster.Answer[cluster.Status]) {
				cluster.PrintStatus(w, answers, all)
			})
		},
	}
	command.Flags().BoolVar(&all, "all", false, "list every problem and every node that has it")
	return command
}
