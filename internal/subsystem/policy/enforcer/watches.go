package enforcer

import (
	"cmp"
	"maps"

	"twill/internal/kubeapi"
	"twill/internal/kubewatch"
	"twill/internal/subsystem/policy"
)

var (
	policyKind    = &kubewatch.Kind[policy.Policy]{Path: "/apis/networking.k8s.io/v1/networkpolicies", Decode: policy.DecodePolicy}
	podKind       = &kubewatch.Kind[policy.Pod]{Path: "/api/v1/pods", Decode: policy.DecodePod}
	namespaceKind = &kubewatch.Kind[policy.Namespace]{Path: "/api/v1/namespaces", Decode: policy.DecodeNamespace}
)

// A watch is a subscription that can be opened and closed, and whose changes can wait.
type watch[T any] struct {
	subscription *kubewatch.Subscription[T]
	// Update has the changes that were received and not yet applied.
	kubeapi.Update[T]
}

func (w *watch[T]) open(kind *kubewatch.Kind[T], hub *kubewatch.Hub, wake func()) {
	if w.subscription == nil {
		w.subscription = kind.Subscribe(hub, wake)
	}
}

func (w *watch[T]) close() {
	if w.subscription != nil {
		w.subscription.Close()
	}
	*w = watch[T]{}
}

func (w *watch[T]) receive() {
	if w.subscription == nil {
		return
	}
	update := w.subscription.Take()
	if w.Changed != nil {
		maps.Copy(w.Changed, update.Changed)
		update.Changed = w.Changed
	}
	w.Update = update
}

func (w *watch[T]) take() (changed map[string]*T) {
	changed, w.Changed = w.Changed, nil
	return changed
}

// watches follows policies and, only while there are any, pods and namespaces.
type watches struct {
	policies        watch[policy.Policy]
	pods            watch[policy.Pod]
	namespaces      watch[policy.Namespace]
	clusterPolicies watch[policy.Policy]
	// nodes is open only while a rule selects any.
	nodes watch[policy.Node]
}

func (w *watches) receive() {
	// Policies come last, so that no pod is newer than the policies that select it.
	w.pods.receive()
	w.namespaces.receive()
	w.nodes.receive()
	w.policies.receive()
	w.clusterPolicies.receive()
}

func (w *watches) policiesListed() bool { return w.policies.Listed && w.clusterPolicies.Listed }

func (w *watches) listed() bool {
	return w.policiesListed() && w.pods.Listed && w.namespaces.Listed && (w.nodes.Listed || w.nodes.subscription == nil)
}

// policiesStale returns why policies of either kind may be missing.
func (w *watches) policiesStale() error { return cmp.Or(w.policies.Stale, w.clusterPolicies.Stale) }

// stale returns why a watch may have missed something.
func (w *watches) stale() error {
	return cmp.Or(w.policiesStale(), w.pods.Stale, w.namespaces.Stale, w.nodes.Stale)
}
