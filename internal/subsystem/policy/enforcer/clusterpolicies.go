package enforcer

import (
	"net/netip"
	"slices"

	"twill/internal/kubewatch"
	"twill/internal/model"
	"twill/internal/subsystem/policy"
	"twill/subnet"
)

var (
	clusterPolicyKind = &kubewatch.Kind[policy.Policy]{
		Path: "/apis/policy.networking.k8s.io/v1beta1/clusternetworkpolicies", Custom: true, Decode: policy.DecodeClusterPolicy,
	}
	nodeKind = &kubewatch.Kind[policy.Node]{Path: "/api/v1/nodes", Decode: policy.DecodeNode}
)

// applyClusterPolicies moves those that were received into the cluster, and
// follows Nodes while a rule selects any.
func (e *enforcer) applyClusterPolicies() {
	w := &e.watches
	changed := w.clusterPolicies.take()
	for name, value := range changed {
		e.cluster.SetPolicy("", name, value)
		e.recompile = true
	}
	switch {
	case len(changed) == 0:
	case !slices.ContainsFunc(e.cluster.ClusterPolicies(), (*policy.Policy).UsesNodes):
		w.nodes.close()
	case w.nodes.subscription == nil:
		// Until they are listed, a Deny of nodes would match none. The rules stay as they are.
		e.cluster.ClearNodes()
		e.complete = false
		w.nodes.open(nodeKind, e.Watches, e.wake)
	}
	for name, value := range w.nodes.take() {
		e.cluster.SetNode(name, value)
	}
}

// podNetworksOf leaves out a pod network that holds the nodes' own addresses too.
func podNetworksOf(node model.Node) subnet.Networks {
	return slices.DeleteFunc(slices.Clone(node.Networks), func(network netip.Prefix) bool {
		return slices.ContainsFunc(node.Underlay[:], func(u model.Underlay) bool { return network.Contains(u.Address) })
	})
}
