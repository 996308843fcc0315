package main

import (
	"github.com/spf13/cobra"

	"twill/internal/linux/nft"
	"twill/internal/ops/kuberouter"
	"twill/internal/ops/migrate"
	"twill/internal/ops/trafficcheck"
)

// jobCommands are what `twill migrate`, `twill install --cluster` and the chart run in pods.
func jobCommands() []*cobra.Command {
	return []*cobra.Command{{
		Use: migrate.TrafficCommand + " [ADDRESS]...", Short: "Exchange data with these pods, or with none answer others", Hidden: true,
		RunE: func(command *cobra.Command, hosts []string) error {
			if len(hosts) == 0 {
				return trafficcheck.Serve(command.Context())
			}
			return trafficcheck.Exchange(command.Context(), hosts)
		},
	}, {
		Use: migrate.RemoveKubeRouterCommand, Short: "Remove the rules of k3s's policy controller", Hidden: true, Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			conn, err := nft.Open()
			if err != nil {
				return err
			}
			return kuberouter.Remove(conn)
		},
	}, {
		Use: migrate.BlockClearCommand + " NETWORK...", Short: "Keep pod traffic off the default route while no agent runs", Hidden: true, Args: cobra.MinimumNArgs(1),
		RunE: func(_ *cobra.Command, networks []string) error { return migrate.BlockClear(networks) },
	}}
}
