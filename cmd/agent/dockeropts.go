package main

import "github.com/spf13/cobra"

func dockerOptsCommand() *cobra.Command { return nil }
