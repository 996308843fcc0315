package subnet

import (
	"context"
	"maps"
	"net/netip"
	"sync"
)

// A Store holds the cluster's leases. Only Run talks to a server: the other
// methods return at once, so an outage never stalls the agent's loop.
type Store interface {
	// Run follows the server until ctx ends, retrying for ever, and calls wake
	// whenever Take has something new.
	Run(ctx context.Context, wake func())
	// Take returns the store's view, and the peers changed since the last call.
	Take() (View, Changes)
	// Publish says what this node wants published. The store makes it so, and
	// keeps it so. Repeating a claim costs nothing.
	Publish(Claim)
}

// A View is what a store knows about the network and this node.
type View struct {
	// Config is complete, with its Networks, or nil while the store doesn't know it.
	Config *Config
	// Own is this node's lease as the server holds it. It has subnets only if
	// they are valid for Config, and the rest only once that was published.
	Own Lease
	// Preferred is, by family, the local address that the operator chose for this node.
	Preferred [2]netip.Addr
	// Internal lists the addresses at which the cluster knows this node.
	Internal []netip.Addr
	// Annotations are this node's settings under the annotation prefix, without it.
	Annotations map[string]string
	// Listed is true from the first complete list of leases on.
	Listed bool
	// Unleased says that the server holds no subnets for this node, so that its
	// last ones may be another's. Own also lacks subnets while they are merely
	// not confirmed yet.
	Unleased bool
	// Published is true while the server holds the latest Claim.
	Published bool
	// Trouble says what the store is waiting for or failing at, and how to fix it.
	Trouble error
}

// A Claim is what this node wants the others to know.
type Claim struct {
	Backend string
	// Endpoints is indexed by Family. A store that allocates subnets takes each
	// Subnet as a preference: it is the one that the node held last, if any.
	Endpoints [2]Endpoint
	// Offers is as in Lease.
	Offers string
	// Former holds the addresses that the node published last, if any. A store
	// that knows nodes by address finds by them the lease of one that has moved.
	Former [2]netip.Addr
	// Ready says that the node's network works.
	Ready bool
}

// MovedFrom reports whether a claim gives up an address of an earlier one. A
// store then connects anew: a connection from a lost address fails with no error.
func (c Claim) MovedFrom(earlier Claim) bool {
	for family, endpoint := range earlier.Endpoints {
		if endpoint.PublicIP.IsValid() && endpoint.PublicIP != c.Endpoints[family].PublicIP {
			return true
		}
	}
	return false
}

// Changes holds other nodes' leases by name. A nil lease is gone.
type Changes map[string]*Lease

// A Mailbox hands a store's updates to the loop. It implements Store.Take.
type Mailbox struct {
	mu      sync.Mutex
	view    View
	changes Changes
}

// Post delivers a view and the changes that go with it, as one. It keeps the map.
func (m *Mailbox) Post(view View, changes Changes) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.view = view
	if len(m.changes) == 0 {
		m.changes = changes
	} else {
		maps.Copy(m.changes, changes)
	}
}

// Take returns the latest view and the changes posted since the last call.
func (m *Mailbox) Take() (View, Changes) {
	m.mu.Lock()
	defer m.mu.Unlock()
	changes := m.changes
	m.changes = nil
	return m.view, changes
}
