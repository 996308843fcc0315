package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/model"
	"twill/internal/ops/cli"
	"twill/internal/subsystem/policy/enforcer"
	"twill/internal/subsystem/policy/recorder"
)

func policyCommand() *cobra.Command {
	var asJSON bool
	command := &cobra.Command{
		Use:   "policy",
		Short: "Ask the running agent about NetworkPolicies",
	}
	cli.BindJSON(command.PersistentFlags(), &asJSON)
	command.AddCommand(explainCommand(&asJSON), &cobra.Command{
		Use:   "status",
		Short: "List this node's pods with their policies and their dropped packets",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			status, err := enforcer.StatusEndpoint.Call(command.Context(), struct{}{})
			if err != nil {
				return err
			}
			return cli.Print(command.OutOrStdout(), status, asJSON, printPolicyStatus)
		},
	}, cli.SuggestCommand(recorder.Stream.Call))
	return command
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
