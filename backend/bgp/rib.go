package bgp

import (
	"maps"
	"net/netip"
	"sync"
	"time"

	"twill/subnet"
)

// longestWait bounds the wait for the routers' tables. A router that is down
// must not keep the node unready, nor routes from before a restart alive.
const longestWait = 20 * time.Second

// A rib holds what one speaker has received, for the agent's loop to take.
type rib struct {
	setup    setup
	deadline time.Time

	mu      sync.Mutex
	best    map[netip.Prefix]offer
	changed map[netip.Prefix]struct{}
	routers map[netip.Addr]*routerState
}

// An offer is a router's way to a prefix. The zero offer is none.
type offer struct{ router, nextHop netip.Addr }

type routerState struct {
	Session
	// awaited says, by family, that End-of-RIB has yet to come.
	awaited [2]bool
}

func newRIB(s setup) *rib {
	r := &rib{
		setup: s, deadline: time.Now().Add(min(longestWait, time.Duration(s.restartTime)*time.Second)),
		best: map[netip.Prefix]offer{}, routers: map[netip.Addr]*routerState{},
	}
	for _, router := range s.routers {
		r.routers[router.address] = &routerState{
			Session: Session{Address: router.address, ASN: router.asn, State: "idle"}, awaited: [2]bool{true, true},
		}
	}
	return r
}

func (r *rib) setBest(prefix netip.Prefix, best offer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if old, known := r.best[prefix]; known {
		r.routers[old.router].Accepted--
		delete(r.best, prefix)
	}
	if best != (offer{}) {
		r.routers[best.router].Accepted++
		r.best[prefix] = best
	}
	if r.changed == nil {
		r.changed = map[netip.Prefix]struct{}{}
	}
	r.changed[prefix] = struct{}{}
}

// setState reports whether the session came up or went down. When it is up,
// carried says which families it has.
func (r *rib) setState(router netip.Addr, state string, up bool, carried [2]bool) (flipped bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.routers[router]
	flipped = s.Up != up
	if s.State, s.Up = state, up; up {
		s.awaited = carried
	}
	return flipped
}

func (r *rib) endOfRIB(router netip.Addr, family subnet.Family) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.routers[router].awaited[family] = false
}

// take returns the offers that changed since the last call, or with all, the
// standing ones too. Complete says that no more are worth waiting for.
func (r *rib) take(all bool) (offers map[netip.Prefix]offer, complete bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	offers = make(map[netip.Prefix]offer, len(r.changed))
	for prefix := range r.changed {
		offers[prefix] = r.best[prefix]
	}
	r.changed = nil
	if all {
		maps.Copy(offers, r.best)
	}
	complete = len(r.routers) > 0
	for _, s := range r.routers {
		complete = complete && s.awaited == [2]bool{}
	}
	return offers, complete || time.Now().After(r.deadline)
}

// down lists the routers whose sessions are not established.
func (r *rib) down() []netip.Addr {
	var routers []netip.Addr
	for _, s := range r.sessions() {
		if !s.Up {
			routers = append(routers, s.Address)
		}
	}
	return routers
}

func (r *rib) sessions() []Session {
	r.mu.Lock()
	defer r.mu.Unlock()
	sessions := make([]Session, len(r.setup.routers))
	for i, router := range r.setup.routers {
		sessions[i] = r.routers[router.address].Session
	}
	return sessions
}
