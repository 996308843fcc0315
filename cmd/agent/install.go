package main

import "github.com/spf13/cobra"

func installCommand() *cobra.Command { return nil }
