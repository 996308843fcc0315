// Package subnet is the vocabulary that every other part of twill shares: the
// network's Config, a node's Lease, the Store that holds leases, and the
// subnet.env file through which the agent speaks to the CNI plugin.
package subnet

import (
	"fmt"
	"net/netip"
)

// Family is an IP version. It indexes the two-element arrays that hold one
// value for each.
type Family uint8

// The IP versions.
const (
	IPv4 Family = iota
	IPv6
)

// Families lists every Family, to range over.
var Families = [...]Family{IPv4, IPv6}

// FamilyOf returns the family of an address.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

func (f Family) String() string { return [...]string{"IPv4", "IPv6"}[f] }

// MarshalText gives the family's name.
func (f Family) MarshalText() ([]byte, error) { return []byte(f.String()), nil }

// UnmarshalText reads the family's name.
func (f *Family) UnmarshalText(text []byte) error {
	for _, *f = range Families {
		if f.String() == string(text) {
			return nil
		}
	}
	return fmt.Errorf("%q is not an IP version", text)
}

// HeaderLen is the size in bytes of the family's IP header.
func (f Family) HeaderLen() int { return [...]int{20, 40}[f] }

// MinMTU is the smallest MTU that the family works with.
func (f Family) MinMTU() int { return [...]int{576, 1280}[f] }
