package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/model"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/enforcer"
)

var errDenied = errors.New("policy denies the connection")

func policyCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "policy",
		Short: "Ask the running agent about NetworkPolicies",
		// Without these two, a mistyped subcommand would exit with 0, as an allowed connection does.
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error { return command.Help() },
	}
	command.PersistentFlags().BoolVar(&asJSON, "json", false, "print JSON")

	command.AddCommand(&cobra.Command{
		Use:   "explain SRC DST PORT",
		Short: "Say whether a connection is allowed, and by which policy and rule",
		Long: `Say whether a connection is allowed, and by which policy and rule.

SRC and DST are each a pod, as NAMESPACE/NAME, or an address. DST may also be
a domain name. For a Service,
give one of its pods and the target port. The exit status is 0 only if
policies allow the connection.`,
		Example: `  twill policy explain shop/web-0 shop/db-0 5432
  twill policy explain shop/web-0 192.0.2.53 53/udp`,
		Args: cobra.ExactArgs(3),
		RunE: func(command *cobra.Command, args []string) error {
			explanation, err := enforcer.ExplainEndpoint.Call(command.Context(), policy.Query{Source: args[0], Destination: args[1], Port: args[2]})
			if err == nil {
				err = printAnswer(command.OutOrStdout(), explanation, asJSON, printExplanation)
			}
			if err == nil && !explanation.Allowed {
				return errDenied
			}
			return err
		},
	}, &cobra.Command{
		Use:   "status",
		Short: "List this node's pods with their policies and their dropped packets",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			status, err := enforcer.StatusEndpoint.Call(command.Context(), struct{}{})
			if err != nil {
				return err
			}
			return printAnswer(command.OutOrStdout(), status, asJSON, printPolicyStatus)
		},
	})
	return command
}

func printExplanation(w io.Writer, e enforcer.Explanation) {
	word := map[bool]string{true: "allowed", false: "denied"}
	fmt.Fprintf(w, "%s: %s\n", word[e.Allowed], e.Connection)
	fmt.Fprintf(w, "  egress\t%s\t%s\n", word[e.Egress.Allowed], e.Egress.Reason)
	fmt.Fprintf(w, "  ingress\t%s\t%s\n", word[e.Ingress.Allowed], e.Ingress.Reason)
	if !e.Allowed && e.Mode == string(model.Audit) {
		fmt.Fprintln(w, "This node only audits: it counts these packets and lets them pass.")
	}
}

func printPolicyStatus(w io.Writer, status enforcer.Status) {
	if status.Mode == string(model.Off) {
		fmt.Fprintln(w, "mode: off")
		return
	}
	fate := "dropped"
	if status.Mode == string(model.Audit) {
		fate = "would have dropped"
	}
	fmt.Fprintf(w, "mode: %s, state: %s, policies: %d\n", status.Mode, status.State, status.Policies)
	if len(status.Pods) == 0 {
		return
	}
	fmt.Fprintf(w, "%s: %d packets in, %d out, %d forged\n\n", fate, status.Drops.Ingress, status.Drops.Egress, status.Drops.Forged)
	fmt.Fprintln(w, "POD\tADDRESS\tIN\tOUT\tFORGED\tINGRESS\tEGRESS")
	for _, pod := range status.Pods {
		name := "(unknown)"
		if pod.Name != "" {
			name = pod.Namespace + "/" + pod.Name
		}
		isolation := cmp.Or(strings.Join(pod.Ingress, ","), "(open)") + "\t" + cmp.Or(strings.Join(pod.Egress, ","), "(open)")
		if pod.Waiting != "" {
			isolation = "(closed)\t(closed) " + pod.Waiting
		}
		fmt.Fprintf(w, "%s\t%s\t%d\t%d\t%d\t%s\n", name, pod.Addresses[0], pod.Drops.Ingress, pod.Drops.Egress, pod.Drops.Forged, isolation)
	}
	if len(status.Rules) > 0 {
		fmt.Fprintln(w, "\nTIER\tPOLICY\tDENY RULE\tPACKETS")
	}
	for _, rule := range status.Rules {
		fmt.Fprintf(w, "%s\t%s\t%s\t%d\n", rule.Tier, rule.Policy, rule.Rule, rule.Packets)
	}
}
