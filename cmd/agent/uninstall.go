package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"twill/backend/catalog"
	"twill/internal/cnistate"
	"twill/internal/instance"
	"twill/internal/kubeapi"
	"twill/internal/leasecache"
	"twill/internal/ops/migrate"
	"twill/internal/ops/uninstall"
	"twill/internal/subsystem"
	"twill/subnet/etcd"
	"twill/subnet/kube"
)

func uninstallCommand() *cobra.Command {
	var (
		options               uninstall.Options
		store                 storeFlags
		cluster               clusterFlags
		keepLease, everywhere bool
		notesFile             string
	)
	command := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove all that twill made on this node, and its lease",
		Long: `Remove every device, route, rule, program, file and annotation that twill
made on this node, and nothing else. Stop the agent first.

The lease is in Kubernetes or etcd, so give the flags or variables by which the
agent finds its store, or else --keep-lease.

With --cluster it runs anywhere, with a kubeconfig, and does this on every node.`,
		Example: `  twill uninstall --dry-run --keep-lease
  twill uninstall --kube-subnet-mgr --kubeconfig-file=/etc/kubernetes/kubelet.conf
  twill uninstall --etcd-endpoints=https://etcd:2379
  twill uninstall --cluster`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if everywhere {
				cluster.DryRun = options.DryRun
				if err := cluster.load(command); err != nil {
					return err
				}
				return migrate.Uninstall(command.Context(), cluster.Options, options.Force)
			}
			if err := cluster.refuseAny(); err != nil {
				return fmt.Errorf("%w; for this node alone, use --kubeconfig-file", err)
			}
			if err := readEnvironment(command.Flags()); err != nil {
				return err
			}
			if err := instance.Select(options.StateDir, options.SubnetFile); err != nil {
				return err
			}
			alone := instance.Alone(options.StateDir)
			options.StateDir, options.KeepPlugin = instance.Dir(options.StateDir), !alone
			saved := leasecache.Open(options.StateDir, slog.Default())
			name := saved.Lease("").Name
			if name != "" && !strings.HasPrefix(saved.ConfigSource(), etcd.SourcePrefix) {
				store.useKubernetes = true
			}
			if name == "" && store.useKubernetes && !keepLease && !options.ToFlannel {
				if name = os.Getenv("NODE_NAME"); name == "" {
					command.PrintErrln("twill: warning: no lease is saved here, so the Node keeps any that it has; set NODE_NAME to remove it")
				}
			}
			options.Release = func(ctx context.Context, dryRun bool) ([]string, error) {
				if keepLease || name == "" {
					return nil, nil
				}
				found, err := store.release(ctx, name, dryRun)
				if err != nil {
					return nil, fmt.Errorf("cannot give up the lease %s: %w; give the agent's flags for its store, or --keep-lease", name, err)
				}
				return found, nil
			}
			options.Subsystems = subsystem.OwnedBy(append(catalog.Subsystems(), subsystems()...), subsystem.Agent{Alone: alone, Kubernetes: store.useKubernetes})
			var notes bytes.Buffer
			options.Notes = io.MultiWriter(command.OutOrStdout(), &notes)
			if err := uninstall.Run(command.Context(), options, command.OutOrStdout()); err != nil || notesFile == "" {
				return err
			}
			return os.WriteFile(notesFile, notes.Bytes(), 0o600)
		},
	}
	flags := command.Flags()
	flags.SortFlags = false
	flags.BoolVar(&options.DryRun, "dry-run", false, "only list what would be removed")
	flags.BoolVar(&options.Force, "force", false, "go ahead although pods are attached; they lose their network")
	flags.BoolVar(&keepLease, "keep-lease", false, "leave the node's lease in Kubernetes or etcd")
	flags.BoolVar(&options.ToFlannel, "to-flannel", false, "leave the network and its pods to a Flannel that is already running")
	flags.StringVar(&notesFile, "notes-file", "", "with --to-flannel, a `file` that also gets the list of what has to stay")
	flags.BoolVar(&everywhere, "cluster", false, "uninstall from every node of a cluster, and delete the DaemonSet")
	cluster.bind(flags)
	command.MarkFlagsMutuallyExclusive("cluster", "to-flannel")
	command.MarkFlagsMutuallyExclusive("cluster", "keep-lease")
	flags.StringVar(&options.CNIBinDir, "cni-bin-dir", cnistate.DefaultBinDir, "the `folder` of plugins")
	flags.StringVar(&options.CNIConfDir, "cni-conf-dir", cnistate.DefaultConfDir, "the `folder` of conflists")
	bindPaths(flags, &options.Paths)
	store.bind(flags)
	return command
}

// release gives up a lease in the store that the flags describe.
func (f *storeFlags) release(ctx context.Context, name string, dryRun bool) ([]string, error) {
	if !f.useKubernetes {
		store, err := f.openEtcd()
		if err != nil {
			return nil, err
		}
		return store.Release(ctx, name, dryRun)
	}
	server, err := kubeapi.LoadConfig(f.apiURL, f.kubeconfig)
	if err != nil {
		return nil, err
	}
	client, err := kubeapi.New(server)
	if err != nil {
		return nil, err
	}
	return kube.Release(ctx, client, f.kube.AnnotationPrefix, name, dryRun)
}
