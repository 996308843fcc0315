package enforcer

import (
	"errors"
	"testing"

	"twill/internal/kubeapi"
	"twill/internal/subsystem/policy"
)

func TestPodsWaitWhilePoliciesMayBeMissing(t *testing.T) {
	var f feed
	postPod := func(key string) {
		merge(&f.news.pods, kubeapi.Update[policy.Pod]{Changed: map[string]*policy.Pod{key: {}}, Listed: true})
	}
	expect := func(trouble error, pods int, complete bool) {
		t.Helper()
		merge(&f.news.policies, kubeapi.Update[policy.Policy]{Listed: true, Trouble: trouble})
		if taken := f.take(); len(taken.pods.Changed) != pods || taken.complete() != complete {
			t.Errorf("with trouble %v: %d pods, complete=%t; want %d, %t", trouble, len(taken.pods.Changed), taken.complete(), pods, complete)
		}
	}
	outage := errors.New("outage")
	f.news.namespaces.Listed = true

	postPod("a/listed")
	expect(outage, 0, false)
	expect(nil, 1, true)

	postPod("a/early")
	expect(outage, 0, true)
	postPod("a/late")
	expect(nil, 2, true)
	expect(nil, 0, true)
}
