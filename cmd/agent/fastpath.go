package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func bindFastPath(flags *pflag.FlagSet, enabled *bool) {
	flags.Func("fast-path", "`auto` or off", func(text string) error { *enabled = text == "auto"; return nil })
}

func fastPathCommand() *cobra.Command { return nil }
