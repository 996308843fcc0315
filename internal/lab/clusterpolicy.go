package lab

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
)

// clusterPolicyDefinition is upstream's, with the experimental fields, from the module that the agent is built with.
var clusterPolicyDefinition = sync.OnceValues(func() ([]byte, error) {
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "sigs.k8s.io/network-policy-api").Output()
	if err != nil {
		return nil, err
	}
	return os.ReadFile(filepath.Join(strings.TrimSpace(string(dir)), "config/crd/experimental/policy.networking.k8s.io_clusternetworkpolicies.yaml"))
})

func (a *API) resource(group, version, plural string) dynamic.ResourceInterface {
	client, err := dynamic.NewForConfig(a.Config)
	must(a.c.t, err)
	return client.Resource(schema.GroupVersionResource{Group: group, Version: version, Resource: plural})
}

// ClusterPolicies is a client for ClusterNetworkPolicies.
func (a *API) ClusterPolicies() dynamic.ResourceInterface {
	return a.resource("policy.networking.k8s.io", "v1beta1", "clusternetworkpolicies")
}

// DefineClusterPolicies installs the definition of ClusterNetworkPolicy, and waits until it is served.
func (a *API) DefineClusterPolicies() {
	a.c.t.Helper()
	definition, err := clusterPolicyDefinition()
	must(a.c.t, err)
	a.Apply(string(definition))
	Eventually(a.c.t, func() error {
		_, err := a.ClusterPolicies().List(context.Background(), metav1.ListOptions{})
		return err
	})
}

// UndefineClusterPolicies removes the definition, and with it every ClusterNetworkPolicy.
func (a *API) UndefineClusterPolicies() {
	a.c.t.Helper()
	const name = "clusternetworkpolicies.policy.networking.k8s.io"
	definitions := a.resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")
	must(a.c.t, definitions.Delete(context.Background(), name, metav1.DeleteOptions{}))
	Eventually(a.c.t, func() error {
		if _, err := definitions.Get(context.Background(), name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return fmt.Errorf("the definition is still there, or: %w", err)
		}
		return nil
	})
}
