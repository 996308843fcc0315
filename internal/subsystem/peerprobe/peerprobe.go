// Package peerprobe pings a few peers through the overlay, so that the nodes
// between them notice an outage of any one. It reports what it finds, and never
// makes a node unready: one dead node must not stall a rollout.
package peerprobe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"twill/internal/job"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/internal/probe"
	"twill/internal/subsystem"
)

const (
	// A peer is unreachable when it fails two rounds in a row, which takes at
	// most two intervals and the four seconds of a round.
	interval = 8 * time.Second
	// maxFailing bounds the peers that are probed again because they failed.
	maxFailing = 16
)

type prober struct {
	subsystem.Base
	off     bool
	journal *journal.Journal
	job     *job.Job

	ring      ring
	lastRound time.Time
	// round belongs to the job while that is busy.
	round   *round
	probed  int
	failing map[model.PeerKey]*failure
}

// A round is one probe of each of some peers.
type round struct {
	keys   []model.PeerKey
	peers  []*model.Peer
	faults []probe.Fault
	err    error
}

type failure struct {
	fault     probe.Fault
	address   netip.Addr
	since     time.Time
	confirmed bool
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &prober{failing: map[model.PeerKey]*failure{}} }

func (*prober) Name() string { return "probes" }

func (p *prober) Flags(flags *pflag.FlagSet) {
	flags.Func("peer-probes", "`mode` of the pings that notice unreachable peers: on or off (default on)", func(text string) error {
		mode := strings.ToLower(strings.TrimSpace(text))
		if mode != "on" && mode != "off" {
			return errors.New("use on or off")
		}
		p.off = mode == "off"
		return nil
	})
}

func (p *prober) Start(env subsystem.Env) (bool, error) {
	p.journal, p.job, p.lastRound = env.Journal, env.Jobs.New(), time.Now()
	return !p.off, nil
}

func (p *prober) Sync(pass *model.Pass) error {
	p.ring.update(pass)
	for _, change := range pass.Changed {
		if !answersPings(change.New) {
			p.forget(change.PeerKey)
		}
	}
	if p.round != nil && !p.job.Busy() {
		p.finishRound(pass)
	}
	if pass.Tick && p.round == nil && pass.Listed && time.Since(p.lastRound) >= interval {
		p.startRound(pass)
	}
	return nil
}

// targets returns the successors, the peers that failed, and one more, which in
// time finds a fault between any two nodes.
func (p *prober) targets(pass *model.Pass) []model.PeerKey {
	keys := slices.AppendSeq(p.ring.keys(), maps.Keys(p.failing))
	if len(p.failing) < maxFailing {
		for key, peer := range pass.Peers { // A map's order is random.
			if answersPings(peer) && !slices.Contains(keys, key) {
				keys = append(keys, key)
				break
			}
		}
	}
	slices.SortFunc(keys, compareKeys)
	return slices.Compact(keys)
}

func (p *prober) startRound(pass *model.Pass) {
	r := &round{keys: p.targets(pass)}
	if p.lastRound, p.probed = time.Now(), len(r.keys); len(r.keys) == 0 {
		return
	}
	for _, key := range r.keys {
		r.peers = append(r.peers, pass.Peers[key])
	}
	overlay := probe.NewOverlay(pass.Host, pass.Plan.Tunnels, pass.Plan.MTU)
	p.round = r
	p.job.Submit(func(ctx context.Context) error {
		var paths []probe.Path
		for i, key := range r.keys {
			paths = append(paths, overlay.PathTo(r.peers[i].Lease.Endpoints[key.Family].Subnet, r.address(i)))
		}
		r.faults, r.err = probe.Test(ctx, paths)
		return nil // The next round is the next try.
	})
}

// address is in the other family if that one's tunnel carries both.
func (r *round) address(i int) netip.Addr {
	endpoints, family := r.peers[i].Lease.Endpoints, r.keys[i].Family
	return cmp.Or(endpoints[family].PublicIP, endpoints[1-family].PublicIP)
}

func (p *prober) finishRound(pass *model.Pass) {
	r := p.round
	p.round = nil
	if errors.Is(r.err, context.Canceled) {
		return // The agent is stopping.
	}
	p.journal.Report(p.Name(), r.err)
	for i, fault := range r.faults {
		key := r.keys[i]
		switch known := p.failing[key]; {
		case fault == probe.Fault{} || !answersPings(pass.Peers[key]):
			p.forget(key)
		case known == nil:
			p.failing[key] = &failure{since: p.lastRound}
		default:
			known.fault, known.address, known.confirmed = fault, r.address(i), true
			p.journal.Report(subjectOf(key), errors.New(fault.Describe(fmt.Sprintf("%s (%s)", key.Name, known.address))))
		}
	}
}

func (p *prober) forget(key model.PeerKey) {
	if p.failing[key] != nil {
		delete(p.failing, key)
		p.journal.Report(subjectOf(key), nil)
	}
}

// subjectOf is a peer's subject, which keeps the problem out of this Node's Events.
func subjectOf(key model.PeerKey) string { return key.Subject() + " unreachable" }
