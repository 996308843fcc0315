package cni

import (
	"strings"

	"github.com/containernetworking/cni/pkg/ns"
	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"twill/internal/cnistate"
)

// Serve answers the invocation in this process's environment and input. It
// exits with a failure if the plugin fails.
func Serve(plugin Plugin, about string) {
	add := func(call *Call) error {
		result, err := plugin.Add(call)
		if err != nil {
			return err
		}
		return types.PrintResult(result, call.Version)
	}
	check := func(call *Call) error {
		if call.Previous == nil {
			return Invalid("prevResult", "missing; CHECK needs the result of this interface's ADD, so ADD it first")
		}
		return plugin.Check(call)
	}
	skel.PluginMainFuncs(skel.CNIFuncs{
		Add:    handler(Add, add),
		Del:    handler(Del, plugin.Del),
		Check:  handler(Check, check),
		GC:     handler(GC, plugin.GC),
		Status: handler(Status, plugin.Status),
	}, version.All, about)
}

func handler(command string, run func(*Call) error) func(*skel.CmdArgs) error {
	return func(args *skel.CmdArgs) error {
		if err := refuseOwnNamespace(args); err != nil {
			return err
		}
		call := &Call{Command: command, Netns: args.Netns, Args: parseArgs(args.Args), Config: args.StdinData}
		if command != GC && command != Status {
			call.ID = cnistate.ID{Container: args.ContainerID, IfName: args.IfName}
		}
		if err := call.readEnvelope(); err != nil {
			return err
		}
		return withCode(run(call))
	}
}

// refuseOwnNamespace makes skel's own check before the work instead of after
// it, by when DEL would have deleted the node's interface.
func refuseOwnNamespace(args *skel.CmdArgs) error {
	if strings.EqualFold(args.NetnsOverride, "true") || args.NetnsOverride == "1" {
		return nil
	}
	own, err := ns.CheckNetNS(args.Netns)
	switch {
	case err != nil:
		return err
	case own:
		return Errorf(types.ErrInvalidNetNS, "CNI_NETNS %q is the node's own network namespace; name the pod's", args.Netns)
	}
	args.NetnsOverride = "1" // So skel does not check again.
	return nil
}
