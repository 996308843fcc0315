package kernel

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// maxEvents bounds the queue. Past it, reading everything again is cheaper.
const maxEvents = 4096

// An event is never acted on. It only shows which readings are out of date.
type event interface {
	invalidates(k *Kernel) staleness
}

type eventQueue struct {
	mu     sync.Mutex
	events []event
}

func (q *eventQueue) add(e event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.events) == maxEvents {
		q.events = []event{lostEvents{}}
	}
	q.events = append(q.events, e)
}

func (q *eventQueue) take() []event {
	q.mu.Lock()
	defer q.mu.Unlock()
	events := q.events
	q.events = nil
	return events
}

// Watch follows the kernel's events until ctx ends, and calls wake when
// Refresh has some to look at.
func (k *Kernel) Watch(ctx context.Context, wake func()) error {
	post := func(e event) {
		if e != nil {
			k.events.add(e)
			wake()
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return follow(ctx, netlink.LinkSubscribe, linkEventOf, post) })
	group.Go(func() error { return follow(ctx, netlink.AddrSubscribe, addressEventOf, post) })
	group.Go(func() error { return follow(ctx, netlink.RouteSubscribe, routeEventOf, post) })
	group.Go(func() error { return follow(ctx, netlink.NeighSubscribe, neighborEventOf, post) })
	group.Go(func() error { return follow(ctx, tcSubscribe, tcEventOf, post) })
	group.Go(func() error { return follow(ctx, ruleSubscribe, func(e ruleEvent) event { return e }, post) })
	return group.Wait()
}

type update interface {
	netlink.LinkUpdate | netlink.AddrUpdate | netlink.RouteUpdate | netlink.NeighUpdate | tcEvent | ruleEvent
}

// follow keeps one subscription alive. It ends whenever its socket overflows.
func follow[U update](ctx context.Context, subscribe func(chan<- U, <-chan struct{}) error, convert func(U) event, post func(event)) error {
	for ctx.Err() == nil {
		subscription, cancel := context.WithCancel(ctx)
		updates := make(chan U, 64)
		if err := subscribe(updates, subscription.Done()); err != nil {
			cancel()
			return fmt.Errorf("subscribing to the kernel's events: %w", err)
		}
		post(lostEvents{})
		for u := range updates {
			post(convert(u))
		}
		cancel()
	}
	return nil
}

// subscribe is like the netlink package's subscriptions, for the groups that it lacks.
func subscribe[U update](updates chan<- U, done <-chan struct{}, headerSize int, decode func([]byte) U, groups ...uint) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, groups...)
	if err != nil {
		return err
	}
	go func() { <-done; socket.Close() }()
	go func() {
		defer close(updates)
		for {
			messages, _, err := socket.Receive()
			if err != nil {
				return
			}
			for _, message := range messages {
				if len(message.Data) >= headerSize {
					updates <- decode(message.Data)
				}
			}
		}
	}()
	return nil
}

// lostEvents stands for whatever happened while nobody was listening.
type lostEvents struct{}

func (lostEvents) invalidates(*Kernel) staleness { return staleAll }

func when(invalid bool, what staleness) staleness {
	if invalid {
		return what
	}
	return 0
}

type linkEvent struct {
	index         int
	state         linkState
	veth, deleted bool
}

func linkEventOf(u netlink.LinkUpdate) event {
	if u.Family == unix.AF_BRIDGE { // About a bridge's port, not the link itself.
		return nil
	}
	return linkEvent{index: int(u.Index), state: stateOf(u.Link), veth: u.Type() == "veth", deleted: u.Header.Type == unix.RTM_DELLINK}
}

func (e linkEvent) invalidates(k *Kernel) staleness {
	if known, found := k.host.byIndex(e.index); found {
		return when(e.deleted || stateOf(known.Link) != e.state, k.affectedBy(known.Name)|k.affectedBy(e.state.name))
	}
	return when(!e.deleted && !e.veth, k.affectedBy(e.state.name))
}

// affectedBy returns what a change to a link makes stale. Most links, such as the
// one on which IPVS keeps every Service's address, carry nothing that matters.
func (k *Kernel) affectedBy(link string) staleness {
	switch {
	case k.devices.plans(link) || k.host.OnLink.links[link] || link != PodBridge && slices.ContainsFunc(k.host.Routes, func(r Route) bool { return r.Link == link }):
		return staleAll
	case link == PodBridge:
		return staleLinks | staleRoutes
	default:
		return staleLinks
	}
}

type addressEvent struct {
	index   int
	address netip.Prefix
	usable  bool
}

func addressEventOf(u netlink.AddrUpdate) event {
	address := Prefix(&u.LinkAddress)
	if !address.Addr().IsGlobalUnicast() {
		return nil
	}
	return addressEvent{index: u.LinkIndex, address: address, usable: u.NewAddr && usable(address.Addr(), u.Flags)}
}

func (e addressEvent) invalidates(k *Kernel) staleness {
	known, _ := k.host.byIndex(e.index)
	return when(slices.Contains(known.Addresses, e.address) != e.usable, k.affectedBy(known.Name))
}

type routeEvent struct {
	foundRoute
	deleted, main bool
}

func routeEventOf(u netlink.RouteUpdate) event {
	if u.Table == unix.RT_TABLE_LOCAL || u.Dst == nil || u.Dst.IP.IsLinkLocalUnicast() {
		return nil
	}
	return routeEvent{routeFrom(&u.Route), u.Type == unix.RTM_DELROUTE, u.Table == unix.RT_TABLE_MAIN}
}

func (e routeEvent) invalidates(k *Kernel) staleness {
	r := k.named(e.foundRoute)
	stale := when(r.foreign && !k.host.OnLink.holds(r.Dst), staleLinks|staleOnLink)
	if !e.main {
		return stale
	}
	// The event for a new link, or for the address behind this route, comes on
	// another socket, and may be later.
	if k.describesHost(r) && (r.Link == unknownLink || slices.Contains(k.host.Routes, r) == e.deleted) {
		stale |= staleLinks | staleRoutes
	}
	return stale | when(k.routes.contradicts(r, e.deleted), staleRoutes)
}

// A ruleEvent is a change to the routing rules.
type ruleEvent struct{}

func ruleSubscribe(updates chan<- ruleEvent, done <-chan struct{}) error {
	return subscribe(updates, done, 0, func([]byte) ruleEvent { return ruleEvent{} }, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV6_RULE)
}

func (ruleEvent) invalidates(*Kernel) staleness { return staleOnLink }

type neighborEvent struct {
	foundNeighbor
	deleted bool
}

func neighborEventOf(u netlink.NeighUpdate) event {
	return neighborEvent{neighborFrom(&u.Neigh), u.Type == unix.RTM_DELNEIGH}
}

func (e neighborEvent) invalidates(k *Kernel) staleness {
	link := k.names[e.linkIndex]
	switch {
	case !k.devices.plans(link):
		return 0
	case e.fdb:
		return when(k.fdb.contradicts(e.fdbEntry(link), e.deleted), staleFDB)
	default:
		return when(k.neighbors.contradicts(e.neighbor(link), e.deleted), staleNeighbors)
	}
}
