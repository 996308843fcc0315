// Command kubectl-twill asks twill's questions of a whole cluster, from any
// system. kubectl runs it as `kubectl twill`, and twill runs it for --cluster.
// It is a program of its own so that the agent links none of its libraries.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/client-go/util/exec"
	"k8s.io/klog/v2"

	"twill/internal/ops/cli"
)

// version is set by the build.
var version = "devel"

func main() {
	klog.SetLogger(logr.Discard()) // Each failure is reported with its node.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := rootCommand().ExecuteContext(ctx)
	stop()
	if remote, ok := errors.AsType[exec.ExitError](err); ok {
		os.Exit(remote.ExitStatus()) // The node has said why.
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "twill:", strings.ReplaceAll(err.Error(), "\n", "; "))
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "kubectl-twill",
		Short: "Ask every node of a cluster about its pod network",
		Long: `Ask every node of a cluster about its pod network.

It runs twill in the agents' pods, as kubectl exec would, with your own rights.`,
		Example: `  kubectl twill status
  kubectl twill doctor -n shop web-0 svc/db 5432`,
		Annotations: map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl twill"},
	}
	s := new(session)
	s.bind(root.PersistentFlags())
	root.AddCommand(statusCommand(s), doctorCommand(s), policyCommand(s), cli.ConnectionsCommand(s.connections), cli.VersionCommand(version))
	cli.Prepare(root)
	return root
}
