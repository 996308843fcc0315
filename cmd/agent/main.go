// Command twill is the node agent, and the commands that operate it. With no
// subcommand it runs the agent, under Flannel's flags.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"twill/internal/ops/cli"
	"twill/internal/subsystem/policy/recorder"

	"github.com/spf13/cobra"
)

// version is set by the build.
var version = "devel"

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	root := rootCommand()
	root.SetArgs(doubleDashes(root.Flags(), os.Args[1:]))
	err := handOver(root, os.Args[1:])
	if err == nil {
		err = root.ExecuteContext(ctx)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "twill:", strings.ReplaceAll(err.Error(), "\n", "; "))
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := agentCommand()
	root.AddCommand(
		everywhere(statusCommand()), everywhere(doctorCommand()), everywhere(policyCommand()), everywhere(cli.ConnectionsCommand(recorder.Stream.Call)), fastPathCommand(),
		withClusterInstall(installCommand()), migrateCommand(), uninstallCommand(), dockerOptsCommand(), cli.VersionCommand(version),
	)
	root.AddCommand(jobCommands()...)
	cli.Prepare(root)
	return root
}
