package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"twill/internal/cnistate"
	"twill/internal/control"
	"twill/internal/ops/kubeconfig"
	"twill/subnet"
)

// clusterProgram asks every node. It is apart so that the agent links none of its libraries.
const clusterProgram = "kubectl-twill"

// everywhere marks a command that clusterProgram has too.
func everywhere(command *cobra.Command) *cobra.Command {
	command.Annotations = map[string]string{clusterProgram: ""}
	command.PersistentFlags().Bool("cluster", false, "ask every node, with kubectl's kubeconfig and flags; the default on a machine that is no node")
	command.PersistentFlags().String("node", "", "ask the node with this `name` in the same way")
	return command
}

// handOver replaces this process with clusterProgram, if the command line is for it.
func handOver(root *cobra.Command, args []string) error {
	if len(args) == 0 || !slices.ContainsFunc(root.Commands(), func(command *cobra.Command) bool {
		_, marked := command.Annotations[clusterProgram]
		return marked && command.Name() == args[0]
	}) {
		return nil
	}
	has := func(flags ...string) bool {
		return slices.ContainsFunc(args, func(arg string) bool {
			name, value, _ := strings.Cut(arg, "=")
			return slices.Contains(flags, name) && value != "false"
		})
	}
	switch {
	case has("--cluster", "--node", "--kubeconfig", "--context"):
	case anyExists(control.Dir, subnet.DefaultEnvPath), has("--help", "-h", "--subnet-file"):
		return nil // A node stays a node while its agent is down.
	case kubeconfig.Exists():
	case anyExists(cnistate.DefaultConfDir):
		return nil
	default:
		return errors.New("no twill agent has run on this machine, and there is no kubeconfig; run this on a node, or name a cluster with --kubeconfig or KUBECONFIG")
	}
	self, _ := os.Executable() // Without it, PATH may still have the program.
	path, err := exec.LookPath(filepath.Join(filepath.Dir(self), clusterProgram))
	if err != nil {
		path, err = exec.LookPath(clusterProgram)
	}
	if err != nil {
		return fmt.Errorf("asking a cluster needs the program %s, from twill's archive, beside twill or on PATH", clusterProgram)
	}
	return syscall.Exec(path, append([]string{path}, args...), os.Environ())
}

func anyExists(paths ...string) bool {
	return slices.ContainsFunc(paths, func(path string) bool {
		_, err := os.Stat(path)
		return !errors.Is(err, fs.ErrNotExist)
	})
}
