package ipsec

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"twill/backend"
	"twill/internal/journal"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

// A peer is what the loop knows of one.
type peer struct {
	connection
	session session
	// reqID names the SAs by which the node sends. Zero matches none.
	reqID uint32
	// policies are those that it has put in the table.
	policies []policy
}

func (*ipsec) Name() string { return "ipsec" }

func (b *ipsec) Start(env subsystem.Env) (bool, error) {
	b.env, b.peers = env, map[string]*peer{}
	b.policies, b.ike = newPolicyTable(env.Journal), newNegotiator(b.options, env)
	return true, nil
}

// Sync writes a peer's policies before charon hears of it, so that the node
// accepts packets as soon as the peer can send any.
func (b *ipsec) Sync(pass *model.Pass) error {
	// The changes are taken in even if the kernel cannot be read: they come only once.
	readErr := b.policies.refresh(pass)
	changed, switched := b.updatePeers(pass)
	if readErr != nil {
		readErr = fmt.Errorf("reading the XFRM policies: %w; the kernel needs the module xfrm_user", readErr)
	}
	err := errors.Join(readErr, b.policies.apply(pass.Listed))
	b.ike.set(changed)
	// The peer moves to the new SAs when it sees them in use.
	for _, p := range switched {
		p.probe(0)
	}
	if b.daemon == nil {
		b.daemon = b.env.Jobs.New()
		b.daemon.Submit(func(ctx context.Context) error { return b.ike.run(ctx, b.program, b.daemon.Recovered) })
	}
	if err = errors.Join(err, b.daemon.Err()); err == nil && !b.ike.isUp() {
		return fmt.Errorf("%w for charon to start", journal.ErrWaiting)
	}
	return err
}

// updatePeers plans the policies of the peers whose lease or session has changed. It
// returns the connections that differ, and the peers that have new SAs to send by.
func (b *ipsec) updatePeers(pass *model.Pass) (changed map[string]connection, switched []*peer) {
	sessions := b.ike.takeSessions()
	names := slices.Collect(maps.Keys(sessions))
	for _, change := range pass.Changed {
		names = append(names, change.Name)
	}
	if pass.Replanned {
		names = slices.AppendSeq(names, maps.Keys(b.peers))
		for key := range pass.Peers {
			names = append(names, key.Name)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	// Withdrawals come first, because a subnet may move from one lease to another.
	for _, name := range names {
		if p := b.peers[name]; p != nil {
			b.policies.withdraw(p.policies)
		}
	}
	changed = map[string]connection{}
	for _, name := range names {
		p, c := b.peers[name], connectionTo(name, pass)
		if c == (connection{}) {
			if delete(b.peers, name); p != nil {
				changed[name] = c
			}
			continue
		}
		if p == nil || p.connection != c {
			// The SAs of the last agent's charon go on working until there are new ones.
			p = &peer{connection: c, reqID: b.policies.sendsBy(c)}
			b.peers[name], changed[name] = p, c
		} else if s, reported := sessions[name]; reported {
			p.session = s
		}
		if s := p.session; s.exists() && s.reqID != p.reqID && (s.settled || p.reqID == 0) {
			p.reqID, switched = s.reqID, append(switched, p)
		}
		p.policies = policiesFor(c, p.reqID, !pass.Plan.Changing)
		b.policies.plan(p.policies)
	}
	return changed, switched
}

// Verify reports whether ESP passes both ways. A handshake alone would not do: many
// networks pass IKE, which is UDP, and drop ESP.
//
// A node's probes are empty until ESP has come from the peer. So a longer packet
// shows that the peer has had one of this node's, or has already moved.
func (b *ipsec) Verify(node model.Node, lease subnet.Lease) bool {
	p := b.peers[lease.Name]
	if p == nil || !p.session.settled {
		return false
	}
	// IPv6 cannot send into a device that has no route yet.
	if outerFamily(node) == subnet.IPv6 {
		return true
	}
	var packets, bytes uint64
	for _, spi := range p.session.inbound {
		if sa, err := readSA(p.local, spi); err == nil {
			packets, bytes = packets+sa.Statistics.Packets, bytes+sa.Statistics.Bytes
		}
	}
	p.probe(int(min(packets, 1)))
	return bytes > packets*uint64(subnet.IPv4.HeaderLen()+udpHeaderLen)
}

func (p *peer) probe(size int) {
	for _, pods := range p.remoteSubnets {
		if pods.IsValid() {
			backend.Probe(deviceName, pods, size)
			return
		}
	}
}
