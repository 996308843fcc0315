// Package stores tests the two stores against the real API server and real
// etcd: on their own, and inside the agent.
package stores

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"twill/internal/lab"
	"twill/subnet"
)

func TestMain(m *testing.M) { lab.Main(m) }

// A follower runs a store, and takes its news only when woken, as the loop does.
type follower struct {
	subnet.Store
	t    *testing.T
	stop func()

	mu    sync.Mutex
	known knowledge
}

type knowledge struct {
	subnet.View
	peers   subnet.Changes
	wakeups int
}

func follow(t *testing.T, store subnet.Store) *follower {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	f := &follower{Store: store, t: t, known: knowledge{peers: subnet.Changes{}}, stop: func() { cancel(); running.Wait() }}
	running.Go(func() { store.Run(ctx, f.take) })
	t.Cleanup(f.stop)
	return f
}

func (f *follower) take() {
	f.mu.Lock()
	defer f.mu.Unlock()
	view, changes := f.Take()
	f.known.View = view
	f.known.wakeups++
	for name, lease := range changes {
		if f.known.peers[name] = lease; lease == nil {
			delete(f.known.peers, name)
		}
	}
}

// await returns what is known, once that satisfies done.
func (f *follower) await(what string, done func(knowledge) bool) (known knowledge) {
	f.t.Helper()
	lab.Eventually(f.t, func() error {
		f.mu.Lock()
		defer f.mu.Unlock()
		known = f.known
		if known.peers = maps.Clone(known.peers); !done(known) {
			return fmt.Errorf("waiting for %s; the store has %+v", what, known)
		}
		return nil
	})
	return known
}

func (f *follower) awaitPublished() knowledge {
	f.t.Helper()
	return f.await("the claim to be published", func(k knowledge) bool { return k.Published && k.Trouble == nil })
}

func (f *follower) awaitTrouble(text string) knowledge {
	f.t.Helper()
	return f.await("trouble with "+text, func(k knowledge) bool { return k.Trouble != nil && strings.Contains(k.Trouble.Error(), text) })
}

func (f *follower) awaitPeers(names ...string) knowledge {
	f.t.Helper()
	slices.Sort(names)
	return f.await(fmt.Sprint("the peers ", names), func(k knowledge) bool {
		return k.Listed && slices.Equal(slices.Sorted(maps.Keys(k.peers)), names)
	})
}

// claimAt returns the claim of the host at 192.0.2.<host>.
func claimAt(host int) subnet.Claim {
	return subnet.Claim{Backend: "vxlan", Endpoints: [2]subnet.Endpoint{{
		PublicIP: netip.AddrFrom4([4]byte{192, 0, 2, byte(host)}),
		Data:     fmt.Sprintf(`{"VNI":1,"VtepMAC":"02:00:00:00:00:%02x"}`, host),
	}}}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}
