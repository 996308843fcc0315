package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"twill/internal/lookup"
	"twill/internal/ops/cli"
	"twill/internal/ops/cluster"
)

func policyCommand(s *session) *cobra.Command {
	command := &cobra.Command{Use: "policy", Short: "Ask the agents about NetworkPolicies"}
	command.AddCommand(explainCommand(s), policyStatusCommand(s), cli.SuggestCommand(s.connections))
	return command
}

func explainCommand(s *session) *cobra.Command {
	return &cobra.Command{
		Use:   "explain SOURCE DEST [PORT]",
		Short: "Say whether a connection is allowed, and by which policy and rule",
		Long: `Say whether a connection is allowed, and by which policy and rule. The exit
status is 0 only if policies allow it, to every endpoint of a Service.

` + cli.QueryHelp,
		Example: `  kubectl twill policy explain -n shop web-0 svc/db 5432`,
		Args:    cobra.RangeArgs(2, 3),
		RunE: func(command *cobra.Command, args []string) error {
			plan, err := s.resolve(command.Context(), args)
			question := []string{cluster.PlanFlag(plan)}
			if errors.Is(err, lookup.ErrNoObject) && lookup.MayBeDomain(args[1]) {
				// Only the source's node knows what the name resolved to.
				plan, err = s.resolve(command.Context(), []string{args[0], args[0]})
				question = []string{plan.Source.Addr.String(), args[1], cmp.Or(append(args, "")[2], "icmp")}
			}
			if err != nil {
				return err
			}
			// Any agent knows every policy, and those at the ends know their own pods best.
			nodes := append(cluster.Involved(s.nodes, plan), s.nodes...)
			i := slices.IndexFunc(nodes, func(node cluster.Node) bool { return s.node == "" || node.Name == s.node })
			if i < 0 {
				return fmt.Errorf("there is no Linux node %q", s.node)
			}
			return s.relay(command, nodes[i], quickTimeout, append([]string{"policy", "explain"}, question...)...)
		},
	}
}

func policyStatusCommand(s *session) *cobra.Command {
	var all bool
	command := &cobra.Command{
		Use:   "status",
		Short: "List pods with their policies, those with the most denied packets first",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := s.connect(command.Context(), s.node); err != nil {
				return err
			}
			return printAll(command, s, s.query(quickTimeout, "policy", "status", "--json"), func(w io.Writer, answers []cluster.Answer[cluster.PolicyStatus]) {
				cluster.PrintPolicyStatus(w, answers, s.kube.Namespace(), all)
			})
		},
	}
	command.Flags().BoolVar(&all, "all", false, "list every pod")
	return command
}
