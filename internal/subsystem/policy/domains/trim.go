package domains

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"twill/internal/linux/conntrack"
)

// The limits on one pod's grants. At trimAt, those with no open connection go: all
// that have expired, and then the next to expire until trimTo are left.
const (
	trimTo    = 3072
	trimAt    = 4096
	maxGrants = 8192
)

// trimSpares is how long a pod has to use an answer, however many it gets.
const trimSpares = 100 * time.Millisecond

// tcpTimeWait and the states after it are those of a connection that has ended.
const tcpTimeWait conntrack.TCPState = 7

// needsTrim spares the reading of all connections while it would find them still open.
func (p *pod) needsTrim(now time.Time) bool {
	return len(p.grants) >= trimAt && (len(p.grants) >= p.afterTrim+trimAt-trimTo || now.Sub(p.lastTrim) > time.Second)
}

// trim revokes grants of the pods that have many.
func (r *registry) trim(ctx context.Context) error {
	start, inUse := time.Now(), map[*pod]map[netip.Addr]bool{}
	r.mu.Lock()
	pods := r.pods // The map is replaced, and never changed.
	for p := range r.each {
		if p.needsTrim(start) {
			inUse[p] = map[netip.Addr]bool{}
		}
	}
	r.mu.Unlock()
	if len(inUse) == 0 {
		return nil
	}

	connections, err := conntrack.Open()
	if err != nil {
		return fmt.Errorf("find the connections to domain names: %w", err)
	}
	defer connections.Close()
	err = connections.Each(ctx, conntrack.Filter{}, func(entry conntrack.Entry) error {
		if used := inUse[pods[entry.Original.Source.Addr()]]; used != nil && entry.TCPState < tcpTimeWait {
			used[entry.Reply.Source.Addr()] = true
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("find the connections to domain names: %w", err)
	}
	return r.change(func(e *edit) {
		for p, used := range inUse {
			p.trim(used, start, e)
		}
	})
}

// trim knows of the connections that were open at start, so it spares later grants.
func (p *pod) trim(used map[netip.Addr]bool, start time.Time, e *edit) {
	for _, key := range slices.SortedFunc(maps.Keys(p.grants), func(a, b grantKey) int { return p.grants[a].expires.Compare(p.grants[b].expires) }) {
		g := p.grants[key]
		if len(p.grants) <= trimTo && g.expires.After(start) {
			break
		}
		if !used[key.addr] && g.made.Before(start.Add(-trimSpares)) {
			e.revoke(p, key)
		}
	}
	p.lastTrim, p.afterTrim = e.now, len(p.grants)
}
