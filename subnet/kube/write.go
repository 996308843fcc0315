package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"twill/internal/backoff"
	"twill/internal/kubeapi"
)

const (
	// echoTimeout is how long a write may take to come back through the watch.
	echoTimeout = 10 * time.Second
	// Past a burst, writes are spaced out, so that two agents that take
	// themselves for one node cannot flood the cluster with writes.
	writeBurst    = 10
	writeInterval = 2 * time.Second
)

// write makes every request but the watch: it finds the pod networks, and keeps
// the claim on the Node.
func (s *Store) write(ctx context.Context) {
	var pace backoff.Backoff
	limit := rate.NewLimiter(rate.Every(writeInterval), writeBurst)
	for ctx.Err() == nil {
		undiscovered := s.discover(ctx)
		wrote, err := s.patchNode(ctx)
		err = cmp.Or(undiscovered, err)
		s.update(nil, func(st *state) { st.writeErr = err })
		var retry <-chan time.Time
		if err != nil {
			retry = time.After(pace.Next())
		} else if pace.Reset(); wrote {
			backoff.Sleep(ctx, limit.Reserve().Delay())
			continue
		}
		select {
		case <-ctx.Done():
		case <-s.changed:
		case <-retry:
		}
	}
}

// discover asks the cluster for its pod networks, for as long as the known
// ones don't hold this node's podCIDRs.
func (s *Store) discover(ctx context.Context) error {
	st := s.snapshot()
	if len(s.options.Config.Networks) > 0 || !st.hasPodCIDR() || st.config.fits(st.own.lease) {
		return nil
	}
	config, err := discoverConfig(ctx, s.options.Client, s.options.Config, st.own.lease.Subnets())
	if err != nil {
		return err
	}
	found := newConfigs(config)
	if st.config.whole == nil || !slices.Equal(config.Networks, st.config.whole.Networks) {
		s.update(nil, func(st *state) { st.config = found })
	}
	if !found.fits(st.own.lease) {
		_, _, err = found.grant(st.own.lease)
	}
	return err
}

// patchNode writes what the Node lacks, if anything.
func (s *Store) patchNode(ctx context.Context) (wrote bool, err error) {
	st := s.snapshot()
	_, edits := st.assess()
	// Without the watch, what the Node lacks is unknown, but for a new address, which itself ends the watch.
	if edits == nil || st.readErr != nil && !errors.Is(st.readErr, kubeapi.ErrRelisting) && !st.claim.MovedFrom(s.written) {
		return false, nil
	}
	setCondition := s.options.SetCondition && st.claim.Ready && !st.own.local.available
	if len(edits) == 0 && !setCondition {
		s.written = st.claim
		return false, nil
	}
	patch, err := s.marshalPatch(st.own.local.uid, edits, setCondition)
	if err == nil {
		err = s.options.Client.Patch(ctx, "/api/v1/nodes/"+st.name+"/status", patch)
	}
	if err != nil {
		return false, fmt.Errorf("publish this node's lease: %w", err)
	}
	s.written = st.claim
	s.awaitEcho(ctx, st.own)
	return true, nil
}

// awaitEcho waits for the watch to replace stale, so that no write is made twice.
func (s *Store) awaitEcho(ctx context.Context, stale *node) {
	ctx, cancel := context.WithTimeout(ctx, echoTimeout)
	defer cancel()
	for s.snapshot().own == stale && ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-s.changed:
		}
	}
}

type nodePatch struct {
	Metadata struct {
		// UID makes the patch fail on a Node that was re-created meanwhile.
		UID         string             `json:"uid"`
		Annotations map[string]*string `json:"annotations,omitempty"`
	} `json:"metadata"`
	Status struct {
		Conditions []map[string]string `json:"conditions"`
	} `json:"status,omitzero"`
}

func (s *Store) marshalPatch(uid string, edits annotations, setCondition bool) ([]byte, error) {
	var patch nodePatch
	patch.Metadata.UID = uid
	patch.Metadata.Annotations = map[string]*string{}
	for key, value := range edits {
		if patch.Metadata.Annotations[s.prefix+key] = &value; value == "" {
			patch.Metadata.Annotations[s.prefix+key] = nil
		}
	}
	if setCondition {
		now := time.Now().UTC().Format(time.RFC3339)
		patch.Status.Conditions = []map[string]string{{
			"type": networkUnavailable, "status": "False",
			"reason": ownReason, "message": "twill has set up the pod network on this node",
			"lastHeartbeatTime": now, "lastTransitionTime": now,
		}}
	}
	return json.Marshal(patch)
}
