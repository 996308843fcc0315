package main

import (
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"twill/internal/agent"
	"twill/internal/kubeapi"
	"twill/internal/kubewatch"
	"twill/subnet"
	"twill/subnet/etcd"
	"twill/subnet/kube"
)

// storeFlags chooses and configures the store.
type storeFlags struct {
	useKubernetes                  bool
	apiURL, kubeconfig, configPath string
	kube                           kube.Options

	etcdEndpoints string
	renewMinutes  int
	etcd          etcd.Options
}

func (f *storeFlags) bind(flags *pflag.FlagSet) {
	flags.BoolVar(&f.useKubernetes, "kube-subnet-mgr", false, "keep leases on Kubernetes Nodes, not in etcd")
	flags.StringVar(&f.apiURL, "kube-api-url", "", "`URL` of the API server; not needed in a pod")
	flags.StringVar(&f.kubeconfig, "kubeconfig-file", "", "kubeconfig `file`; not needed in a pod")
	flags.StringVar(&f.kube.AnnotationPrefix, "kube-annotation-prefix", kube.DefaultAnnotationPrefix, "`prefix` of the Node annotations")
	flags.StringVar(&f.configPath, "net-config-path", "/etc/kube-flannel/net-conf.json", "`file` with the network's configuration, for Kubernetes")
	flags.BoolVar(&f.kube.SetCondition, "set-node-network-unavailable", true, "set the Node's NetworkUnavailable condition to False once ready")

	server := &f.etcd.Server
	flags.StringVar(&f.etcdEndpoints, "etcd-endpoints", "http://127.0.0.1:4001,http://127.0.0.1:2379", "etcd's `URLs`, with commas between")
	flags.StringVar(&f.etcd.Prefix, "etcd-prefix", etcd.DefaultPrefix, "`prefix` of the network's keys in etcd")
	flags.StringVar(&server.CAFile, "etcd-cafile", "", "`file` with the CA of etcd's certificate")
	flags.StringVar(&server.CertFile, "etcd-certfile", "", "`file` with the client certificate for etcd")
	flags.StringVar(&server.KeyFile, "etcd-keyfile", "", "`file` with that certificate's key")
	flags.StringVar(&server.Username, "etcd-username", "", "`user` to log in to etcd as")
	flags.StringVar(&server.Password, "etcd-password", "", "that user's `password`; FLANNELD_ETCD_PASSWORD keeps it out of ps")
	flags.IntVar(&f.renewMinutes, "subnet-lease-renew-margin", 60, "renew the lease in etcd at least this many `minutes` before it ends")
}

func (f *storeFlags) openEtcd() (*etcd.Store, error) {
	f.etcd.Server.Endpoints = strings.Fields(strings.ReplaceAll(f.etcdEndpoints, ",", " "))
	f.etcd.RenewMargin = time.Duration(f.renewMinutes) * time.Minute
	return etcd.New(f.etcd)
}

// open sets options.Store, Kubernetes and Watches, and contacts no server. A
// configuration that comes from a file must pass check.
func (f *storeFlags) open(options *agent.Options, check func(*subnet.Config) error) (err error) {
	if !f.useKubernetes {
		f.etcd.Log = options.Log
		options.Store, err = f.openEtcd()
		return err
	}
	if f.kube.Config, err = subnet.LoadConfig(f.configPath); err != nil {
		return err
	}
	if err := check(f.kube.Config); err != nil {
		return err
	}
	server, err := kubeapi.LoadConfig(f.apiURL, f.kubeconfig)
	if err != nil {
		return err
	}
	if options.Kubernetes, f.kube.HangUp, err = kubeapi.Share(server); err != nil {
		return err
	}
	if f.kube.Client, err = kubeapi.New(options.Kubernetes); err != nil {
		return err
	}
	options.Watches = kubewatch.New(f.kube.Client)
	f.kube.NodeName, f.kube.PodName, f.kube.PodNamespace = os.Getenv("NODE_NAME"), os.Getenv("POD_NAME"), os.Getenv("POD_NAMESPACE")
	options.Store, err = kube.New(f.kube)
	return err
}
