// Command twill is the node agent, and the commands that operate it. With no
// subcommand it runs the agent, under Flannel's flags.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// version is set by the build.
var version = "devel"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	root := rootCommand()
	root.SetArgs(doubleDashes(root.Flags(), os.Args[1:]))
	err := root.ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "twill:", strings.ReplaceAll(err.Error(), "\n", "; "))
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := agentCommand()
	root.InitDefaultHelpFlag()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(explainFlagError)
	root.AddCommand(
		statusCommand(), doctorCommand(), policyCommand(), fastPathCommand(),
		withClusterInstall(installCommand()), migrateCommand(), uninstallCommand(), dockerOptsCommand(), versionCommand(),
	)
	root.AddCommand(jobCommands()...)
	return root
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		Run: func(command *cobra.Command, _ []string) {
			fmt.Fprintf(command.OutOrStdout(), "twill %s (%s, %s/%s)\n", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
		},
	}
}
