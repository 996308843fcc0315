package peerprobe

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"twill/internal/model"
	"twill/subnet"
)

func keyOf(i int) model.PeerKey { return model.PeerKey{Name: fmt.Sprint("node", i)} }

func ringOf(self string, peers map[model.PeerKey]*model.Peer) (r ring) {
	r.update(&model.Pass{Node: model.Node{Name: self}, Peers: peers, Replanned: true})
	return r
}

func TestEveryNodeProbesAndIsProbedByAsManyInAnyCluster(t *testing.T) {
	for _, size := range []int{2, 3, 4, 200} {
		probers := map[model.PeerKey]int{}
		for self := range size {
			peers := map[model.PeerKey]*model.Peer{}
			for i := range size {
				peers[keyOf(i)] = &model.Peer{Lease: new(subnet.Lease)}
			}
			delete(peers, keyOf(self))
			r := ringOf(keyOf(self).Name, peers)
			for _, key := range r.keys() {
				probers[key]++
			}
		}
		for i := range size {
			if got, want := probers[keyOf(i)], min(size-1, successors); got != want {
				t.Errorf("of %d nodes, %d probe node%d; want %d", size, got, i, want)
			}
		}
	}
}

func TestTheRingFollowsChanges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pass := &model.Pass{Node: model.Node{Name: "self"}, Peers: map[model.PeerKey]*model.Peer{}}
		r := ringOf("self", nil)
		for _, batch := range rapid.SliceOf(rapid.SliceOfDistinct(rapid.IntRange(0, 12), rapid.ID)).Draw(t, "batches") {
			pass.Changed = nil
			for _, i := range batch {
				change := model.PeerChange{PeerKey: keyOf(i), Old: pass.Peers[keyOf(i)]}
				if delete(pass.Peers, keyOf(i)); change.Old == nil || rapid.Bool().Draw(t, "stays") {
					change.New = &model.Peer{Lease: &subnet.Lease{Windows: rapid.Bool().Draw(t, "windows")}}
					pass.Peers[keyOf(i)] = change.New
				}
				pass.Changed = append(pass.Changed, change)
			}
			r.update(pass)
			if fresh := ringOf("self", pass.Peers); !slices.Equal(r.keys(), fresh.keys()) {
				t.Fatalf("got %v, want %v", r.keys(), fresh.keys())
			}
		}
	})
}
