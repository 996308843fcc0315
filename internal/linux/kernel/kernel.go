package kernel

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/journal"
	"twill/subnet"
)

// A Kernel is the node's network stack. Only one goroutine may use it, besides Watch.
type Kernel struct {
	netlink *netlink.Handle
	journal *journal.Journal
	events  eventQueue

	host *Host
	// names maps the index of every link to its name, as of the last reading.
	names map[int]string
	// podSubnets are the node's own, whose routes belong to the CNI plugin.
	podSubnets [2]netip.Prefix
	// podRanges hold the addresses that twill may have given its devices.
	podRanges subnet.Networks
	// listed are the ranges in which Host has every route of another's.
	listed subnet.Networks

	devices   devices
	neighbors *table[neighborKey, Neighbor]
	// leftovers says which neighbours belong to routes and FDB entries that twill will remove.
	leftovers leftovers
	fdb       *table[fdbKey, FDBEntry]
	routes    *table[routeKey, Route]

	stale       staleness
	linkChanges LinkChanges
}

// staleness says what has to be read again.
type staleness uint8

const (
	staleNeighbors staleness = 1 << iota
	staleFDB
	staleRoutes
	staleLinks
	staleOnLink
	// Links take their routes and neighbours with them, often with no event.
	staleAll = staleNeighbors | staleFDB | staleRoutes | staleLinks | staleOnLink
)

// Open connects to the kernel of the caller's network namespace.
func Open(j *journal.Journal) (*Kernel, error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("opening a netlink socket: %w", err)
	}
	k := &Kernel{netlink: handle, journal: j, host: &Host{}, stale: staleAll}
	k.host.OnLink = k.newOnLink()
	k.devices.settled = map[string]Device{}
	k.neighbors = newTable("neighbor", k.putNeighbor, k.removeNeighbor, k.ownsNeighbor)
	k.fdb = newTable("fdb", k.putFDB, k.removeFDB, func(e FDBEntry) bool { return !e.foreign })
	k.routes = newTable("route", k.putRoute, k.removeRoute, k.ownsRoute)
	// An unreachable route that stood alone for a moment would win over a wider one that works.
	k.routes.fallback = func(r Route) bool { return r.Type != Unicast }
	return k, nil
}

// Close ends the connection. The kernel's state stays as it is.
func (k *Kernel) Close() { k.netlink.Close() }

// Host returns the latest reading of what others have configured.
func (k *Kernel) Host() *Host { return k.host }

// SetPodSubnets names the node's own subnets, so that pods' routes, which come
// and go with pods, are not taken for changes to the host.
func (k *Kernel) SetPodSubnets(subnets [2]netip.Prefix) {
	if subnets != k.podSubnets {
		k.podSubnets = subnets
		k.stale |= staleRoutes
	}
}

// SetPodRanges names the ranges that pods have, or had last. Any other address on
// twill's devices is another's, and stays.
func (k *Kernel) SetPodRanges(ranges subnet.Networks) { k.podRanges = ranges }

// ListRoutesInto has Host list what others route into these ranges.
func (k *Kernel) ListRoutesInto(ranges subnet.Networks) {
	if !slices.Equal(ranges, k.listed) {
		k.listed = ranges
		k.stale |= staleRoutes
	}
}

// Refresh reads again whatever the events so far have made stale.
func (k *Kernel) Refresh() error {
	events := k.events.take()
	if len(events) > 0 {
		k.awaitChange()
	}
	for _, e := range events {
		k.linkChanges.note(e)
		if k.stale != staleAll {
			k.stale |= e.invalidates(k)
		}
	}
	return k.read(true)
}

// awaitChange returns once a change that is under way has ended. Linux announces a
// deletion before it is complete, and a lookup, or since 6.9 a dump, doesn't wait for the
// lock that the change holds. Another deletion must, even one that finds nothing.
func (k *Kernel) awaitChange() {
	_ = k.removeRoute(Route{Dst: netip.PrefixFrom(netip.IPv4Unspecified(), 32), Type: Unreachable, Metric: LastResort})
}

func (k *Kernel) read(countAsRepair bool) error {
	for _, part := range [...]struct {
		stale staleness
		name  string
		read  func(countAsRepair bool) error
	}{
		{staleLinks, "links", k.readLinks},
		{staleRoutes, "routes", k.readRoutes},
		{staleOnLink, "routes to peers", func(bool) error { k.renewOnLink(); return nil }},
		{staleFDB, "FDB", k.readFDB},
		{staleNeighbors, "neighbours", k.readNeighbors}, // Whose they are follows from the two above.
	} {
		if k.stale&part.stale == 0 {
			continue
		}
		_, err := Dump(func() (struct{}, error) { return struct{}{}, part.read(countAsRepair) })
		if err != nil {
			return fmt.Errorf("reading the kernel's %s: %w", part.name, err)
		}
		k.stale &^= part.stale
	}
	return nil
}

// Want adds entries to the plan, in place of any with the same keys. It keeps
// them, so the caller must not change them afterwards.
func (k *Kernel) Want(entries Entries) {
	k.neighbors.set(entries.Neighbors...)
	k.fdb.set(entries.FDB...)
	k.routes.set(entries.Routes...)
}

// Withdraw takes entries out of the plan. One that is wanted again before
// SyncEntries never leaves the kernel.
func (k *Kernel) Withdraw(entries Entries) {
	k.neighbors.unset(entries.Neighbors...)
	k.fdb.unset(entries.FDB...)
	k.routes.unset(entries.Routes...)
}

// SyncEntries writes the planned entries that the kernel lacks and, with prune,
// removes twill's that are not planned. It reports whether the set of entries
// that the kernel refuses has changed; Check tells which they are.
func (k *Kernel) SyncEntries(prune bool) (refusalsChanged bool, err error) {
	var result outcome
	// A route goes in last and out first, so that it never leads nowhere.
	k.neighbors.write(false, k.journal, &result)
	k.fdb.write(false, k.journal, &result)
	k.routes.write(false, k.journal, &result)
	if prune && k.stale == 0 {
		k.routes.write(true, k.journal, &result)
		k.fdb.write(true, k.journal, &result)
		k.neighbors.write(true, k.journal, &result)
	}
	if result.heldBack {
		err = journal.ErrBackingOff
	}
	return result.refusalsChanged, err
}

// Check returns nil if the kernel holds all these planned entries, and
// otherwise why it lacks the first.
func (k *Kernel) Check(entries Entries) error {
	return cmp.Or(k.neighbors.check(entries.Neighbors...), k.fdb.check(entries.FDB...), k.routes.check(entries.Routes...))
}

// Surplus names what a pruning pass would remove now.
func (k *Kernel) Surplus() []string {
	var names []string
	for _, link := range k.host.Interfaces {
		if k.devices.surplus(link) {
			names = append(names, "device "+link.Name)
		}
	}
	for route := range k.routes.surplus() {
		names = append(names, "route "+route.String())
	}
	slices.Sort(names)
	return names
}

// linkIndex returns the index of a link that can take entries.
func (k *Kernel) linkIndex(name string) (int, error) {
	link, found := k.host.Interface(name)
	if !found || !link.Up {
		return 0, errNoLink
	}
	return link.Index, nil
}

// ignoreGone treats the removal of what is already gone as a success.
func ignoreGone(err error) error {
	for _, gone := range [...]error{errNoLink, unix.ENOENT, unix.ESRCH, unix.ENODEV, unix.EADDRNOTAVAIL} {
		if errors.Is(err, gone) {
			return nil
		}
	}
	return err
}
