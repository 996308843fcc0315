package kernel

import (
	"net/netip"
)

// maxAnswers is far above the number of peers. Past it, the answers about those
// that have left are dropped by starting afresh.
const maxAnswers = 1 << 17

// OnLink asks the kernel which addresses it reaches with no router between,
// whatever rules and tables lead there. An answer never changes: once the kernel
// would give another, there is a new Host with a new OnLink.
type OnLink struct {
	k *Kernel
	// answers holds a link's name, or "" for an address that is behind a router.
	answers map[netip.Addr]string
	// links holds the names among them.
	links map[string]bool
}

func (k *Kernel) newOnLink() *OnLink {
	return &OnLink{k: k, answers: map[netip.Addr]string{}, links: map[string]bool{}}
}

// Find returns the link that addr is on. A nil OnLink finds none.
func (o *OnLink) Find(addr netip.Addr) (link string, found bool) {
	if o == nil || !addr.IsValid() {
		return "", false
	}
	link, known := o.answers[addr]
	if !known {
		link = o.ask(addr)
		o.answers[addr], o.links[link] = link, true
	}
	return link, link != ""
}

func (o *OnLink) ask(addr netip.Addr) string {
	routes, err := o.k.netlink.RouteGet(addr.AsSlice())
	if err != nil {
		return ""
	}
	route := o.k.named(routeFrom(&routes[0]))
	if route.Via.IsValid() || IsOverlay(route.Link) {
		return ""
	}
	return route.Link
}

// holds reports whether the kernel still gives the same answers within a range.
// The zero range stands for all.
func (o *OnLink) holds(within netip.Prefix) bool {
	if within.IsSingleIP() {
		link, known := o.answers[within.Addr()]
		return !known || o.ask(within.Addr()) == link
	}
	for addr, link := range o.answers {
		if (!within.IsValid() || within.Contains(addr)) && o.ask(addr) != link {
			return false
		}
	}
	return len(o.answers) < maxAnswers
}

func (k *Kernel) renewOnLink() {
	if !k.host.OnLink.holds(netip.Prefix{}) {
		k.host = &Host{Interfaces: k.host.Interfaces, Routes: k.host.Routes, OnLink: k.newOnLink()}
	}
}
