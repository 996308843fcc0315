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
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
)

const clusterPolicyResource = "clusternetworkpolicies.policy.networking.k8s.io"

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

func (a *API) definitions() dynamic.ResourceInterface {
	return a.resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")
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

// StopServingClusterPolicies turns off the version that ClusterPolicies uses, and leaves the definition's older one.
func (a *API) StopServingClusterPolicies() {
	a.c.t.Helper()
	patch := `[{"op": "test", "path": "/spec/versions/1/name", "value": "v1beta1"}, {"op": "replace", "path": "/spec/versions/1/served", "value": false}]`
	_, err := a.definitions().Patch(context.Background(), clusterPolicyResource, types.JSONPatchType, []byte(patch), metav1.PatchOptions{})
	must(a.c.t, err)
	Eventually(a.c.t, func() error {
		if _, err := a.ClusterPolicies().List(context.Background(), metav1.ListOptions{}); !apierrors.IsNotFound(err) {
			return fmt.Errorf("the version is still served, or: %w", err)
		}
		return nil
	})
}

// UndefineClusterPolicies removes the definition, and with it every ClusterNetworkPolicy.
func (a *API) UndefineClusterPolicies() {
	a.c.t.Helper()
	must(a.c.t, a.definitions().Delete(context.Background(), clusterPolicyResource, metav1.DeleteOptions{}))
	Eventually(a.c.t, func() error {
		if _, err := a.definitions().Get(context.Background(), clusterPolicyResource, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return fmt.Errorf("the definition is still there, or: %w", err)
		}
		return nil
	})
}
