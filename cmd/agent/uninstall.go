package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"twill/internal/agent"
	"twill/internal/cni/install"
	"twill/internal/fastpath"
	"twill/internal/kubeapi"
	"twill/internal/uninstall"
	"twill/subnet/etcd"
	"twill/subnet/kube"
)

func uninstallCommand() *cobra.Command {
	var (
		options   uninstall.Options
		store     storeFlags
		keepLease bool
	)
	command := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove all that twill made on this node, and its lease",
		Long: `Remove every device, route, rule, program, file and annotation that twill
made on this node, and nothing else. Stop the agent first.

The lease is in Kubernetes or etcd, so give the flags or variables by which the
agent finds its store, or else --keep-lease.`,
		Example: `  twill uninstall --dry-run --keep-lease
  twill uninstall --kube-subnet-mgr --kubeconfig-file=/etc/kubernetes/kubelet.conf
  twill uninstall --etcd-endpoints=https://etcd:2379`,
		Args: cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) error {
			if err := readEnvironment(command.Flags()); err != nil {
				return err
			}
			options.Release = func(ctx context.Context, dryRun bool) ([]string, error) {
				name := agent.SavedLease(options.StateDir).Name
				if keepLease || name == "" {
					return nil, nil
				}
				found, err := store.release(ctx, name, dryRun)
				if err != nil {
					return nil, fmt.Errorf("the lease %s is left: %w; give the agent's flags for its store, or --keep-lease", name, err)
				}
				return found, nil
			}
			return uninstall.Run(command.Context(), options, command.OutOrStdout())
		},
	}
	flags := command.Flags()
	flags.SortFlags = false
	flags.BoolVar(&options.DryRun, "dry-run", false, "only list what would be removed")
	flags.BoolVar(&options.Force, "force", false, "go ahead although pods are attached; they lose their network")
	flags.BoolVar(&keepLease, "keep-lease", false, "leave the node's lease in Kubernetes or etcd")
	flags.StringVar(&options.BinDir, "cni-bin-dir", install.DefaultBinDir, "the `folder` of plugins")
	flags.StringVar(&options.ConfDir, "cni-conf-dir", install.DefaultConfDir, "the `folder` of conflists")
	flags.StringVar(&options.BPFDir, "bpf-dir", fastpath.DefaultBPFDir, "the `folder` where the BPF file system is mounted")
	bindPaths(flags, &options.SubnetFile, &options.StateDir, &options.SysctlDir)
	store.bind(flags)
	return command
}

// release gives up a lease in the store that the flags describe.
func (f *storeFlags) release(ctx context.Context, name string, dryRun bool) ([]string, error) {
	if !f.useKubernetes {
		f.etcd.Server.Endpoints = strings.Fields(strings.ReplaceAll(f.etcdEndpoints, ",", " "))
		f.etcd.RenewMargin = time.Duration(f.renewMinutes) * time.Minute
		store, err := etcd.New(f.etcd)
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
