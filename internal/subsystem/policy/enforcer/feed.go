package enforcer

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"sync"

	"twill/internal/cnistate"
	"twill/internal/kubeapi"
	"twill/internal/subsystem/policy"
)

const (
	policiesPath   = "/apis/networking.k8s.io/v1/networkpolicies"
	podsPath       = "/api/v1/pods"
	namespacesPath = "/api/v1/namespaces"
)

// news is what has arrived since the loop last looked.
type news struct {
	// restarted says that the last policy went, and with it all that was known.
	restarted  bool
	policies   kubeapi.Update[policy.Policy]
	pods       kubeapi.Update[policy.Pod]
	namespaces kubeapi.Update[policy.Namespace]
	// arrivals holds the records that the plugin has completed, and portsChanged
	// says that more than that has happened.
	arrivals     []cnistate.Attachment
	portsChanged bool
	// recordTrouble says why such changes go unnoticed.
	recordTrouble error
}

func (n *news) complete() bool { return n.policies.Listed && n.pods.Listed && n.namespaces.Listed }

func (n *news) trouble() error {
	return cmp.Or(n.policies.Trouble, n.pods.Trouble, n.namespaces.Trouble, n.recordTrouble)
}

// A feed gathers news. It follows pods and namespaces only while there are policies.
type feed struct {
	client *kubeapi.Client

	mu   sync.Mutex
	news news
	// listed says that the loop has taken the lists of pods and namespaces.
	listed bool
}

// take returns the news. While policies may be missing it holds back that of
// pods and namespaces, or a pod could be judged before its policy has arrived.
func (f *feed) take() news {
	f.mu.Lock()
	defer f.mu.Unlock()
	taken := f.news
	f.news.restarted, f.news.portsChanged, f.news.arrivals, f.news.policies.Changed = false, false, nil, nil
	if taken.policies.Trouble != nil {
		f.listed = f.listed && !taken.restarted
		taken.pods.Changed, taken.namespaces.Changed, taken.pods.Listed = nil, nil, f.listed
	} else {
		f.news.pods.Changed, f.news.namespaces.Changed, f.listed = nil, nil, taken.complete()
	}
	return taken
}

func (f *feed) post(change func(*news)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change(&f.news)
}

func merge[T any](pending *kubeapi.Update[T], update kubeapi.Update[T]) {
	if pending.Changed != nil {
		maps.Copy(pending.Changed, update.Changed)
		update.Changed = pending.Changed
	}
	*pending = update
}

func (f *feed) run(ctx context.Context, wake func()) {
	names := map[string]bool{}
	var stopSelected func()
	follow(ctx, f.client, policiesPath, policy.DecodePolicy, func(update kubeapi.Update[policy.Policy]) {
		for name, value := range update.Changed {
			if names[name] = true; value == nil {
				delete(names, name)
			}
		}
		switch {
		case len(names) > 0 && stopSelected == nil:
			stopSelected = f.followSelected(ctx, wake)
		case len(names) == 0 && stopSelected != nil:
			stopSelected()
			stopSelected = nil
			f.post(func(n *news) { *n = news{restarted: true, policies: n.policies} })
		}
		f.post(func(n *news) { merge(&n.policies, update) })
		wake()
	})
	if stopSelected != nil {
		stopSelected()
	}
}

// followSelected follows all that policies select, until stop is called.
func (f *feed) followSelected(ctx context.Context, wake func()) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	post := func(change func(*news)) {
		f.post(change)
		wake()
	}
	var running sync.WaitGroup
	running.Go(func() {
		follow(ctx, f.client, podsPath, policy.DecodePod, func(update kubeapi.Update[policy.Pod]) {
			post(func(n *news) { merge(&n.pods, update) })
		})
	})
	running.Go(func() {
		follow(ctx, f.client, namespacesPath, policy.DecodeNamespace, func(update kubeapi.Update[policy.Namespace]) {
			post(func(n *news) { merge(&n.namespaces, update) })
		})
	})
	running.Go(func() { watchRecords(ctx, post) })
	return func() {
		cancel()
		running.Wait()
	}
}

func follow[T any](ctx context.Context, client *kubeapi.Client, path string, decode func(kubeapi.Object) *T, notify func(kubeapi.Update[T])) {
	equal := func(a, b *T) bool { return reflect.DeepEqual(a, b) }
	kubeapi.Mirror[T]{
		Collection: kubeapi.Collection{Path: path}, Decode: decode, Equal: equal, Notify: notify, Strict: path == policiesPath,
	}.Run(ctx, client)
}
