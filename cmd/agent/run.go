package main

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"runtime"
	"runtime/debug"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"twill/backend/catalog"
	"twill/internal/agent"
	"twill/internal/instance"
	"twill/internal/subsystem"
	"twill/subnet"
)

// gcPercent trades a little CPU at the start for memory on every node: once its
// peers are in place, the agent allocates next to nothing.
const gcPercent = 25

// agentFlags is the command line of the agent.
type agentFlags struct {
	agent.Options
	store      storeFlags
	healthIP   netip.Addr
	healthPort uint16
	verbosity  int
}

func agentCommand() *cobra.Command {
	var flags agentFlags
	var showVersion bool
	command := &cobra.Command{
		Use:   "twill",
		Short: "A pod network for Kubernetes that replaces Flannel",
		Long: `twill is a pod network for Kubernetes that replaces Flannel.

With no command it runs the node agent. Flags take one dash or two, and each can
also be set by a variable: --ip-masq by FLANNELD_IP_MASQ.`,
		Example: `  twill --kube-subnet-mgr --ip-masq                  # in a DaemonSet
  twill --etcd-endpoints=https://etcd:2379 --ip-masq # without Kubernetes
  twill status                                       # ask the running agent
  twill doctor                                       # find out what is wrong`,
		Args:              explainArguments,
		PersistentPreRunE: selectAgent,
		RunE: func(command *cobra.Command, _ []string) error {
			if showVersion {
				_, err := fmt.Fprintln(command.OutOrStdout(), version)
				return err
			}
			if err := readEnvironment(command.Flags()); err != nil {
				return err
			}
			return flags.run(command.Context())
		},
	}
	flags.bind(command.Flags())
	// Cobra's own flag would need a template to print as Flannel does: see GOBUILD in the Makefile.
	command.Flags().BoolVar(&showVersion, "version", false, "print the version")
	return command
}

func (f *agentFlags) bind(flags *pflag.FlagSet) {
	flags.SortFlags = false
	f.store.bind(flags)

	underlay := &f.Underlay
	flags.StringArrayVar(&underlay.Interfaces, "iface", nil, "`name or address` of the interface that reaches other nodes; repeat to try several")
	flags.Func("iface-regex", "`pattern` for that interface's address or name, tried after --iface; repeatable", patternFlag(&underlay.Patterns))
	flags.Func("iface-can-reach", "use the interface that routes to this `address`", addressFlag(&underlay.CanReach, subnet.Families[:]...))
	flags.Func("public-ip", "IPv4 `address` at which other nodes reach this one", addressFlag(&underlay.Public[subnet.IPv4], subnet.IPv4))
	flags.Func("public-ipv6", "IPv6 `address` at which other nodes reach this one", addressFlag(&underlay.Public[subnet.IPv6], subnet.IPv6))

	f.Subsystems = subsystems()
	for _, s := range f.Subsystems {
		s.Flags(flags)
	}
	flags.BoolVar(&f.Blackhole, "ip-blackhole-route", false, "silently drop traffic for the node's subnet that no pod takes")
	flags.BoolVar(&f.AllowBackendChange, "allow-backend-change", false, "allow a change from an encrypted backend to one that is not")

	bindPaths(flags, &f.Paths)
	flags.Func("healthz-ip", "`address` of the health server (default all)", addressFlag(&f.healthIP, subnet.Families[:]...))
	flags.Uint16Var(&f.healthPort, "healthz-port", 0, "`port` for /healthz, /readyz and /metrics; 0 for none")
	flags.IntVarP(&f.verbosity, "v", "v", 0, "log `level`; 1 or more adds detail")

	// Flannel's flags that have nothing to set here.
	flags.Int("iptables-resync", 5, "")
	flags.String("vmodule", "", "")
	flags.String("log_backtrace_at", "", "")
	for _, name := range []string{"iptables-resync", "vmodule", "log_backtrace_at"} {
		flags.Lookup(name).Hidden = true
	}
}

func bindPaths(flags *pflag.FlagSet, paths *subsystem.Paths) {
	flags.StringVar(&paths.SubnetFile, "subnet-file", subnet.DefaultEnvPath, "`file` that tells the CNI plugin the node's subnet")
	flags.StringVar(&paths.StateDir, "state-dir", defaultStateDir, "`folder` for what must outlive a reboot")
	flags.StringVar(&paths.SysctlDir, "sysctl-dir", "/proc/sys", "`folder` where the host's /proc/sys is writable")
	flags.StringVar(&paths.BPFDir, "bpf-dir", "/sys/fs/bpf", "the `folder` where the BPF file system is mounted")
}

func (f *agentFlags) run(ctx context.Context) error {
	level := slog.LevelInfo
	if f.verbosity > 0 {
		level = slog.LevelDebug
	}
	f.Log = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: level}))
	slog.SetDefault(f.Log)
	f.Version = version
	f.Underlay.Interfaces = slices.DeleteFunc(f.Underlay.Interfaces, func(name string) bool { return name == "" })
	if f.healthPort != 0 {
		if !f.healthIP.IsValid() {
			f.healthIP = netip.IPv4Unspecified() // Go listens in both families.
		}
		f.HealthAddress = netip.AddrPortFrom(f.healthIP, f.healthPort).String()
	}
	if err := f.store.open(&f.Options, checkBackend); err != nil {
		return err
	}
	if err := instance.Claim(f.StateDir, instance.Identity{SubnetFile: f.SubnetFile, Store: f.store.identity()}); err != nil {
		return err
	}
	f.Subsystems = subsystem.OwnedBy(f.Subsystems, subsystem.Agent{Alone: instance.Alone(f.StateDir), Kubernetes: f.store.useKubernetes})
	f.StateDir = instance.Dir(f.StateDir)
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	runtime.MemProfileRate = 0 // Libraries link the profiler, but nothing reads its samples.
	f.Log.Info("starting twill", "version", version)
	if n := instance.Number(); n > 1 {
		f.Log.Info("another agent came first on this host, and has the fast path", "number", n)
	}
	return agent.Run(ctx, f.Options)
}

// checkBackend finds what is wrong with a configuration's backend before
// anything on the node is touched.
func checkBackend(config *subnet.Config) error {
	_, _, err := catalog.New(config)
	return err
}
