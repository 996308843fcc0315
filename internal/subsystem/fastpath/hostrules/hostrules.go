// Package hostrules finds the rules in the host's firewalls that the fast path must
// not skip. Most rules treat all of a connection's packets alike, so that one
// packet speaks for the rest. A quota, a rate limit or a match on content does not.
package hostrules

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Findings says what stands in the fast path's way. Each is a clause that names a rule, or empty.
type Findings struct {
	// Forwarded is a rule that must see every packet which the node forwards.
	Forwarded string
	// Tunnelled is one that must see every packet of the tunnel's.
	Tunnelled string
	// Young is one that rules out carrying a connection before its entry in conntrack has been checked.
	Young string
	// Unannounced is one whose verdict can change with no event.
	Unannounced string
	// LastNamedPort is the highest destination port by which a rule tells apart the UDP answers that are forwarded.
	LastNamedPort uint16
}

func (f *Findings) merge(other Findings) {
	*f = Findings{
		cmp.Or(f.Forwarded, other.Forwarded), cmp.Or(f.Tunnelled, other.Tunnelled),
		cmp.Or(f.Young, other.Young), cmp.Or(f.Unannounced, other.Unannounced),
		max(f.LastNamedPort, other.LastNamedPort),
	}
}

// A Reader reads the rules of the network namespace that it was opened in. It
// belongs to one goroutine at a time.
type Reader struct {
	conn  *netlink.Conn
	ports []uint16

	generation uint32
	nftables   Findings
	// hooked lists the chains that are on a hook, as of a generation, until nextListing at least.
	hooked           []hookedChain
	listedGeneration uint32
	nextListing      time.Time

	legacyShapes string
	legacyRead   time.Time
	legacy       Findings
}

// Open returns a reader that has read nothing.
func Open() (*Reader, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("connecting to nftables: %w", err)
	}
	return &Reader{conn: conn}, nil
}

// Close ends the reader.
func (r *Reader) Close() error { return r.conn.Close() }

// Read returns the findings for a tunnel on some UDP ports, and whether any rule may have
// changed since the last call. It takes a few system calls if none has.
func (r *Reader) Read(tunnelPorts []uint16) (found Findings, changed bool, err error) {
	if !slices.Equal(tunnelPorts, r.ports) {
		r.ports, r.generation, r.legacyShapes = tunnelPorts, 0, ""
	}
	changed, err = r.readNftables()
	if err != nil {
		return found, true, fmt.Errorf("reading the host's nftables rules: %w", err)
	}
	shapes := r.legacyShapes
	if err := r.readLegacy(); err != nil {
		return found, true, fmt.Errorf("reading the host's legacy iptables rules: %w", err)
	}
	found = r.nftables
	found.merge(r.legacy)
	return found, changed || shapes != r.legacyShapes, nil
}
