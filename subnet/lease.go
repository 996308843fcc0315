package subnet

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
)

// A Lease is what one node tells the others: which pod subnets it holds and
// how to reach them.
type Lease struct {
	// Name identifies the lease in its store, and the node to people.
	Name string
	// Backend is the type of backend that the node runs.
	Backend string
	// Endpoints is indexed by Family. An unused family is the zero Endpoint.
	Endpoints [2]Endpoint
	// Offers lists, in JSON, the backends by which the node can receive. It is empty
	// outside a change of backend.
	Offers string `json:",omitempty"`
	// Addresses are other addresses that the node may send tunnel packets from.
	Addresses []netip.Addr `json:",omitempty"`
	// Age orders leases that claim the same thing: it is when the Node was
	// created, or any other time that every node reads alike.
	Age time.Time `json:",omitzero"`
	// Live says that the node is Ready and not being deleted, where the store can tell.
	Live bool `json:"-"`
	// Windows says that the node runs it, where the store can tell. It then has no twill agent, and answers no ping.
	Windows bool `json:"-"`
	// Defect says why the store could not read the lease. Such a peer is
	// skipped and reported.
	Defect string `json:",omitempty"`
}

// An Endpoint is a lease's part for one family.
type Endpoint struct {
	Subnet   netip.Prefix
	PublicIP netip.Addr
	// Data is the backend's JSON, byte for byte as it is published.
	Data string
	// Defect says why the store could not read this part. The other family's still counts.
	Defect string `json:",omitempty"`
}

// Equal reports whether two leases say the same.
func (l Lease) Equal(other Lease) bool {
	return l.Name == other.Name && l.Backend == other.Backend && l.Endpoints == other.Endpoints && l.Offers == other.Offers &&
		slices.Equal(l.Addresses, other.Addresses) && l.Age.Equal(other.Age) && l.Live == other.Live && l.Windows == other.Windows && l.Defect == other.Defect
}

// CompareAge orders leases from old to new, and by name where the store cannot tell.
func CompareAge(a, b *Lease) int { return cmp.Or(a.Age.Compare(b.Age), cmp.Compare(a.Name, b.Name)) }

// Holds reports whether l keeps its subnet of a family against a rival whose own
// overlaps it: l is live, and the rival is newer or is not.
func (l *Lease) Holds(family Family, rival *Lease) bool {
	return l.Live && (!rival.Live || CompareAge(l, rival) < 0) && l.Endpoints[family].Subnet.Overlaps(rival.Endpoints[family].Subnet)
}

// Runs returns the type of backend that the node runs, or "" if it has published
// nothing. Flannel's udp and alloc backends publish no type, so such a lease is
// read in the light of the type that is configured here.
func (l Lease) Runs(configured string) string {
	switch {
	case l.Backend != "" || !l.Endpoints[IPv4].PublicIP.IsValid():
		return l.Backend
	case configured == "alloc":
		return configured
	default:
		return "udp"
	}
}

// Subnets returns the lease's subnet in each family.
func (l Lease) Subnets() [2]netip.Prefix {
	return [2]netip.Prefix{l.Endpoints[IPv4].Subnet, l.Endpoints[IPv6].Subnet}
}

// HasSubnets reports whether the lease has a subnet in any family.
func (l Lease) HasSubnets() bool { return l.Subnets() != [2]netip.Prefix{} }
