package main

import (
	"cmp"
	"context"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"twill/internal/instance"
	"twill/internal/subsystem"
	"twill/internal/subsystem/fastpath"
	"twill/internal/subsystem/hostports"
	"twill/internal/subsystem/podbridge"
	"twill/internal/subsystem/policy/enforcer"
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

// ownShare leaves out the subsystems that a host has only once, where they are another agent's.
func ownShare(all []subsystem.Subsystem, alone, useKubernetes bool) []subsystem.Subsystem {
	return slices.DeleteFunc(all, func(s subsystem.Subsystem) bool {
		switch s.(type) {
		case *enforcer.Subsystem:
			return !alone && !useKubernetes
		case *fastpath.FastPath:
			return instance.Number() > 1
		default:
			return false
		}
	})
}

// keepPods leaves the plugin's things to the last agent that is uninstalled. The
// pods still object to the removal of the network that the plugin uses by default.
func keepPods(all []subsystem.Subsystem, subnetFile string) (kept []subsystem.Subsystem) {
	for _, s := range all {
		refuser, refuses := s.(subsystem.Refuser)
		switch {
		case s.Name() != hostports.New().Name() && s.Name() != podbridge.New().Name():
			kept = append(kept, s)
		case refuses && subnetFile == subnet.DefaultEnvPath:
			kept = append(kept, refusalOnly{s, refuser})
		}
	}
	return kept
}

type refusalOnly struct {
	subsystem.Subsystem
	subsystem.Refuser
}

func (refusalOnly) Remove(context.Context, *subsystem.Removal) error { return nil }
