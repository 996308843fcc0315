package main

import (
	"cmp"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/instance"
	"twill/subnet"
)

const defaultStateDir = "/var/lib/twill"

// askingCommands are those that put questions to a running agent.
var askingCommands = []string{"status", "doctor", "policy", "flows", "connections"}

// selectAgent has such a command stand for one of the host's agents, by its subnet file.
func selectAgent(command *cobra.Command, _ []string) error {
	if path := strings.Fields(command.CommandPath()); len(path) < 2 || !slices.Contains(askingCommands, path[1]) {
		return nil
	}
	setting := func(name, fallback string) string {
		if flag := command.Flags().Lookup(name); flag != nil && flag.Changed {
			return flag.Value.String()
		}
		return cmp.Or(os.Getenv(variableFor(name)), fallback)
	}
	return instance.Select(setting("state-dir", defaultStateDir), setting("subnet-file", subnet.DefaultEnvPath))
}

// identity names the store among those that a host's agents may use.
func (f *storeFlags) identity() string {
	if f.useKubernetes {
		return "kubernetes"
	}
	return f.etcdEndpoints + " " + f.etcd.Prefix
}
