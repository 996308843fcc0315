package domains

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nfqueue"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// A registry holds what each selected pod may reach, and keeps the kernel's sets the same.
type registry struct {
	conn  *nft.Conn
	grace time.Duration
	// trimDue asks for a call of trim. It must not block.
	trimDue func()

	// editMu is held from a change until the kernel has it, so that edits keep their order.
	editMu sync.Mutex
	// unremoved holds what a failed edit should have removed.
	unremoved map[string][]nft.Element
	// mu is never held while waiting for conn, whose user may be reading Elements.
	mu sync.Mutex
	// pods has each under every one of its addresses.
	pods map[netip.Addr]*pod
	// loaded says that the last agent's grants have been read.
	loaded bool
	// refused counts the addresses that were past a pod's limit.
	refused uint64
}

// change makes one edit of the grants and of the kernel's sets.
func (r *registry) change(write func(*edit)) error {
	r.editMu.Lock()
	defer r.editMu.Unlock()
	e := newEdit()
	e.Remove, r.unremoved = r.unremoved, nil
	r.mu.Lock()
	write(e)
	r.mu.Unlock()
	err := e.apply(r.conn)
	if err != nil {
		r.unremoved = e.Remove
	}
	return err
}

// each yields every pod once. The caller holds mu.
func (r *registry) each(yield func(*pod) bool) {
	for addr, p := range r.pods {
		if addr == p.addresses[0] && !yield(p) {
			return
		}
	}
}

// selectedPods returns a plan's pods that have domains, with no grants.
func selectedPods(plan *policy.Plan) map[policy.PodID]*pod {
	selected := map[policy.PodID]*pod{}
	for i := range plan.Endpoints {
		endpoint := &plan.Endpoints[i]
		domains := endpoint.Domains()
		if len(domains) == 0 || len(endpoint.Addresses) == 0 {
			continue
		}
		id := endpoint.Identified.PodID
		if selected[id] == nil {
			selected[id] = &pod{id: id, domains: domains, grants: map[grantKey]grant{}}
		}
		selected[id].addresses = append(selected[id].addresses, endpoint.Addresses...)
	}
	return selected
}

// follow takes a plan's pods, and revokes the grants of all others.
func (r *registry) follow(plan *policy.Plan) error {
	selected := selectedPods(plan)
	if !r.loaded {
		if err := load(r.conn, selected); err != nil {
			return err
		}
		r.loaded = true
	}
	return r.change(func(e *edit) {
		for old := range r.each {
			if next := selected[old.id]; next != nil && slices.Equal(next.addresses, old.addresses) {
				old.setDomains(next.domains, e)
				selected[old.id] = old
				continue
			}
			for key := range old.grants {
				e.revoke(old, key)
			}
		}
		r.pods = map[netip.Addr]*pod{}
		for _, p := range selected {
			for _, addr := range p.addresses {
				r.pods[addr] = p
			}
		}
	})
}

// setDomains gives a new domain the names that others have had, so that a rule
// can be widened to a wildcard without cutting its connections.
func (p *pod) setDomains(domains []policy.Domain, e *edit) {
	for _, domain := range domains {
		if slices.Contains(p.domains, domain) {
			continue
		}
		tag := domain.Tag()
		for key, g := range maps.Clone(p.grants) {
			key.tag = tag
			if _, known := p.grants[key]; !known && domain.Matches(g.name) && len(p.grants) < maxGrants {
				e.grant(p, key, g)
			}
		}
	}
	p.domains = domains
}

// load reads the grants that the last agent left to some pods. All others go when policy first writes its table.
func load(conn *nft.Conn, pods map[policy.PodID]*pod) error {
	if len(pods) == 0 {
		return nil
	}
	byAddress := map[netip.Addr]*pod{}
	for _, p := range pods {
		for _, addr := range p.addresses {
			byAddress[addr] = p
		}
	}
	for _, family := range subnet.Families {
		once, onceErr := conn.List(ruleset.InetTable, ruleset.OnceResolvedSet(family))
		resolved, err := conn.List(ruleset.InetTable, ruleset.ResolvedSet(family))
		if err = cmp.Or(onceErr, err); err != nil {
			return fmt.Errorf("read the addresses of domain names that the last agent allowed: %w", err)
		}
		now, left := time.Now(), map[string]time.Duration{}
		for _, element := range resolved {
			left[string(element.Key)] = element.Left
		}
		for _, element := range once {
			tag, addresses := binary.NativeEndian.Uint32(element.Key), element.Key[4:]
			own, _ := netip.AddrFromSlice(addresses[:len(addresses)/2])
			addr, _ := netip.AddrFromSlice(addresses[len(addresses)/2:])
			if p := byAddress[own]; p != nil && strings.HasPrefix(element.Comment, p.mark()) {
				p.grants[grantKey{tag, addr}] = grant{name: strings.TrimPrefix(element.Comment, p.mark()), expires: now.Add(left[string(element.Key)])}
			}
		}
	}
	return nil
}

// inspect reads a queued packet, and returns once the kernel allows what it resolves.
func (r *registry) inspect(packet nfqueue.Packet) (pass bool, err error) {
	s, ok := parseSegment(packet.Data)
	if !ok {
		return true, nil
	}
	own, fromPod := s.to.Addr(), packet.Hook == unix.NF_INET_PRE_ROUTING
	if fromPod {
		own = s.from.Addr()
	}
	err = r.change(func(e *edit) {
		p := r.pods[own]
		pass = p == nil || p.observe(s, fromPod, func(found resolution) { r.allow(p, found, e) })
	})
	return pass, err
}

func (r *registry) allow(p *pod, found resolution, e *edit) {
	// A grant gets a little more than it needs, so that most repeats of an answer write nothing.
	needed := e.now.Add(found.ttl + r.grace)
	expires := needed.Add(r.grace / 10)
	for _, domain := range p.domains {
		i := slices.IndexFunc(found.names, domain.Matches)
		if i < 0 {
			continue
		}
		tag := domain.Tag()
		for _, addr := range found.addresses {
			switch old, known := p.grants[grantKey{tag, addr}]; {
			case !known && len(p.grants) >= maxGrants:
				r.refused++
			case old.expires.Before(needed):
				e.grant(p, grantKey{tag, addr}, grant{found.names[i], e.now, expires})
			}
		}
	}
	if p.needsTrim(e.now) {
		r.trimDue()
	}
}

// Elements yields all that one of the kernel's sets should hold.
func (r *registry) Elements(name string) iter.Seq[nft.Element] {
	return func(yield func(nft.Element) bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		now, more := time.Now(), true
		for p := range r.each {
			for key, g := range p.grants {
				p.elements(key, g, now, func(set string, element nft.Element, _ bool) { more = more && (set != name || yield(element)) })
			}
		}
	}
}

// Answers yields those that let a pod open connections now.
func (r *registry) Answers(own netip.Addr) iter.Seq[policy.Answer] {
	return func(yield func(policy.Answer) bool) {
		r.mu.Lock()
		defer r.mu.Unlock()
		p, now := r.pods[own], time.Now()
		if p == nil {
			return
		}
		for key, g := range p.grants {
			if g.expires.After(now) && !yield(policy.Answer{Name: g.name, Addr: key.addr, Tag: key.tag}) {
				return
			}
		}
	}
}
