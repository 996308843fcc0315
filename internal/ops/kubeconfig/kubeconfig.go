// Package kubeconfig gives twill's commands the flags by which kubectl finds a
// cluster and logs in to it.
package kubeconfig

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// Flags holds the values of the flags.
type Flags struct {
	path      string
	overrides clientcmd.ConfigOverrides
}

// Bind adds kubectl's flags, except --cluster, which twill's commands use for
// "on every node". namespaceUsage describes --namespace.
func (f *Flags) Bind(flags *pflag.FlagSet, namespaceUsage string) {
	flags.StringVar(&f.path, "kubeconfig", "", "the kubeconfig `file` (default: kubectl's)")
	names := clientcmd.RecommendedConfigOverrideFlags("")
	names.ContextOverrideFlags.ClusterName.LongName = ""
	names.ContextOverrideFlags.Namespace.Description = namespaceUsage
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	clientcmd.BindOverrideFlags(&f.overrides, flags, names)
}

func (f *Flags) load() clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = f.path
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &f.overrides)
}

// Config describes the cluster's API server, with the caller's credentials.
func (f *Flags) Config() (*rest.Config, error) {
	config, err := f.load().ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("there is no kubeconfig; name one with --kubeconfig or KUBECONFIG")
	} else if err != nil {
		return nil, fmt.Errorf("%w; check --kubeconfig and --context", err)
	}
	return config, nil
}

// Namespace returns the value of --namespace, which may be empty.
func (f *Flags) Namespace() string { return f.overrides.Context.Namespace }

// DefaultNamespace returns the namespace in which kubectl would look for a name.
func (f *Flags) DefaultNamespace() string {
	namespace, _, _ := f.load().Namespace() // Config reports a bad file.
	return cmp.Or(namespace, "default")
}

// Exists reports whether kubectl would find a kubeconfig file here, valid or not.
func Exists() bool {
	config, err := clientcmd.NewDefaultClientConfigLoadingRules().Load()
	return err != nil || len(config.Clusters) > 0
}
