package model

import (
	"net/netip"

	"twill/internal/linux/kernel"
)

// An Underlay is the node's way to its peers in one family.
type Underlay struct {
	Interface string `json:"interface"`
	Index     int    `json:"index"`
	MTU       int    `json:"mtu"`
	// Address is the node's own, and Public the one that peers send to. They
	// differ behind NAT.
	Address netip.Addr `json:"address"`
	Public  netip.Addr `json:"public"`
}

// Valid reports whether the node has an underlay in this family.
func (u Underlay) Valid() bool { return u.Address.IsValid() }

// A Segment is a range that an interface reaches with no router between.
type Segment struct {
	Range     netip.Prefix
	Interface string
}

// Segments lists the ranges on the node's own links.
type Segments []Segment

// Find returns the interface on whose link addr is.
func (s Segments) Find(addr netip.Addr) (name string, found bool) {
	longest := -1
	for _, segment := range s {
		if segment.Range.Bits() > longest && segment.Range.Contains(addr) {
			name, longest = segment.Interface, segment.Range.Bits()
		}
	}
	return name, longest >= 0
}

// SegmentsOf finds the ranges on a host's own links.
func SegmentsOf(host *kernel.Host) Segments {
	var segments Segments
	for _, route := range host.Routes {
		if !route.Via.IsValid() && route.Dst.Bits() > 0 && !kernel.IsOverlay(route.Link) {
			segments = append(segments, Segment{route.Dst, route.Link})
		}
	}
	return segments
}
