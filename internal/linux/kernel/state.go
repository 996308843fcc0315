// Package kernel makes the node's links, addresses, neighbours, forwarding
// entries and routes equal what was planned, and notices when they stop being so.
package kernel

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"

	"twill/internal/instance"
)

// RouteProtocol marks twill's routes: `ip route show proto 116` lists them.
const RouteProtocol = 116

// OwnProtocol is this agent's RouteProtocol. A second on the host has the next number.
func OwnProtocol() netlink.RouteProtocol {
	return netlink.RouteProtocol(RouteProtocol + instance.Number() - 1)
}

// LastResort is the metric of a route that any other to the same range beats.
const LastResort = 1 << 30

// Entries is a set of planned table entries. Links are named, not numbered, so
// that a plan outlives a device that is deleted and made again.
type Entries struct {
	Neighbors []Neighbor
	FDB       []FDBEntry
	Routes    []Route
}

// A Neighbor is a permanent ARP or NDP entry on one of twill's devices.
type Neighbor struct {
	Link string
	IP   netip.Addr
	MAC  MAC
	// Remote replaces MAC on an IP tunnel, whose link-layer addresses are IP addresses.
	Remote netip.Addr
}

// An FDBEntry tells a VXLAN device where a MAC address lives.
type FDBEntry struct {
	Link   string
	MAC    MAC
	Remote netip.Addr

	// foreign marks an entry that was found without twill's mark.
	foreign bool
}

// A Route is an entry of the main routing table.
type Route struct {
	Dst netip.Prefix
	// Link is empty unless the route is Unicast.
	Link string
	Via  netip.Addr
	// Metric is zero for the family's default.
	Metric int
	Type   RouteType
	// OnLink says that Via is on Link whatever Link's addresses are.
	OnLink bool

	// foreign marks a route that was found with another's protocol number.
	foreign  bool
	protocol uint8
}

// RouteType says what a route does with a packet.
type RouteType uint8

// The route types.
const (
	Unicast RouteType = iota
	Unreachable
	Blackhole
)

func (n Neighbor) String() string {
	if n.Remote.IsValid() {
		return fmt.Sprintf("%s dev %s lladdr %s", n.IP, n.Link, n.Remote)
	}
	return fmt.Sprintf("%s dev %s lladdr %s", n.IP, n.Link, n.MAC)
}

func (e FDBEntry) String() string { return fmt.Sprintf("%s dev %s dst %s", e.MAC, e.Link, e.Remote) }

func (r Route) String() string {
	text := [...]string{"", "unreachable ", "blackhole "}[r.Type] + r.Dst.String()
	if r.Via.IsValid() {
		text += " via " + r.Via.String()
	}
	if r.Link != "" {
		text += " dev " + r.Link
	}
	if r.OnLink {
		text += " onlink"
	}
	return text
}

// MAC is an Ethernet address that can be compared. The zero MAC means none.
type MAC [6]byte

// ParseMAC reads the address of one device: a group or zero address is refused.
func ParseMAC(text string) (MAC, error) {
	addr, err := net.ParseMAC(text)
	if mac := macOf(addr); err == nil && mac != (MAC{}) && mac[0]&1 == 0 {
		return mac, nil
	}
	return MAC{}, fmt.Errorf("%.40q is not a device's MAC address", text)
}

func macOf(addr net.HardwareAddr) MAC {
	if len(addr) != len(MAC{}) {
		return MAC{}
	}
	return MAC(addr)
}

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }
