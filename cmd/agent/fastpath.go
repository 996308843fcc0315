package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/internal/agent"
)

func bindFastPath(flags *pflag.FlagSet, options *agent.FastPathOptions) {
	flags.Func("fast-path", "`auto` or off", func(text string) error { options.Enabled = text == "auto"; return nil })
}

func fastPathCommand() *cobra.Command { return nil }
