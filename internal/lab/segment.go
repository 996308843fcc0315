package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/lab/sandbox"
	"twill/subnet"
)

// A Segment is one Ethernet of the underlay. The first is 192.168.50.0/24 and
// fd00:50::/64, the next 51, and so on. Cluster.Outside holds address 1 on each,
// and routes between them.
type Segment struct {
	// Switch holds the bridge, Bridge, and nothing else. Capture or filter there.
	Switch *sandbox.Namespace

	t        T
	number   int
	families []Family
	mtu      int
	lastHost atomic.Int32
	lastPort atomic.Int32
}

// Bridge is the name of the bridge in a Segment's Switch.
const Bridge = "br0"

const (
	firstSegment = 50
	gatewayHost  = 1
	jumboMTU     = 9216
)

// AddSegment adds an Ethernet, routed to the others through c.Outside.
func (c *Cluster) AddSegment() *Segment {
	c.t.Helper()
	number := firstSegment + int(c.lastSegment.Add(1)) - 1
	s := &Segment{Switch: sandbox.NewNet(c.t), t: c.t, number: number, families: c.Options.Underlay, mtu: c.Options.MTU}
	s.lastHost.Store(10)
	s.Switch.Must(func() error {
		// A switch neither talks nor tracks what it carries.
		for _, key := range []string{"bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"} {
			if err := os.WriteFile("/proc/sys/net/"+key, []byte("0"), 0); err != nil && !errors.Is(err, os.ErrNotExist) {
				return err
			}
		}
		return nil
	})
	s.Switch.Sysctl("net/ipv6/conf/default/disable_ipv6", "1")
	must(c.t, s.Switch.Netlink().LinkAdd(&netlink.Bridge{
		LinkAttrs:         netlink.LinkAttrs{Name: Bridge, Flags: net.FlagUp, TxQLen: -1},
		MulticastSnooping: new(false),
	}))
	s.Plug(c.Outside, fmt.Sprint("eth", number-firstSegment), s.Gateway(IPv4), s.Gateway(IPv6))
	return s
}

// Prefix returns the segment's range in a family.
func (s *Segment) Prefix(family Family) netip.Prefix {
	return netip.PrefixFrom(s.Addr(family, 0), [...]int{24, 64}[family])
}

// Addr returns the segment's address with a host number. The lab hands out
// numbers from 11 upward.
func (s *Segment) Addr(family Family, host int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf([...]string{"192.168.%d.%d", "fd00:%d::%d"}[family], s.number, host))
}

// Gateway returns the address of Cluster.Outside on the segment.
func (s *Segment) Gateway(family Family) netip.Addr { return s.Addr(family, gatewayHost) }

// Reserve returns an unused address in each of the underlay's families.
func (s *Segment) Reserve() []netip.Addr {
	host := int(s.lastHost.Add(1))
	var addrs []netip.Addr
	for _, family := range s.families {
		addrs = append(addrs, s.Addr(family, host))
	}
	return addrs
}

// Plug gives a host a NIC on the segment, with the addresses given or else
// unused ones, and returns the addresses.
func (s *Segment) Plug(to Endpoint, nic string, addrs ...netip.Addr) []netip.Addr {
	s.t.Helper()
	if len(addrs) == 0 {
		addrs = s.Reserve()
	}
	host := to.host()
	// The switch takes jumbo frames, so that the NIC alone sets the MTU.
	must(s.t, s.Switch.Netlink().LinkAdd(&netlink.Veth{
		LinkAttrs: s.port(), PeerName: nic, PeerNamespace: netlink.NsFd(host.Fd()), PeerMTU: uint32(s.mtu), PeerTxQLen: -1,
	}))
	link, err := host.Netlink().LinkByName(nic)
	must(s.t, err)
	host.Sysctl("net/ipv6/conf/"+nic+"/accept_dad", "0")
	must(s.t, host.Netlink().LinkSetUp(link))
	for _, addr := range addrs {
		mask := net.CIDRMask(s.Prefix(subnet.FamilyOf(addr)).Bits(), addr.BitLen())
		must(s.t, host.Netlink().AddrAdd(link, &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: mask}, Flags: unix.IFA_F_NODAD}))
	}
	return addrs
}

// Connect gives a host its eth0 on the segment, with its IPs and a default
// route. Call it again to bring back an eth0 that the test deleted.
func (s *Segment) Connect(to Endpoint) {
	s.t.Helper()
	host := to.host()
	host.IPs = s.Plug(host, "eth0", host.IPs...)
	for _, addr := range host.IPs {
		must(s.t, host.Netlink().RouteAdd(&netlink.Route{Gw: s.Gateway(subnet.FamilyOf(addr)).AsSlice()}))
	}
}

// AddHost adds a machine that is not a node.
func (s *Segment) AddHost(name string) *Host {
	s.t.Helper()
	host := NewHost(s.t, name, sandbox.NewHost(s.t))
	s.Connect(host)
	return host
}

// AddTap adds a port for a virtual machine that runs in s.Switch, and returns
// the tap device's name.
func (s *Segment) AddTap() string {
	s.t.Helper()
	name := s.port().Name
	s.Switch.Sh("ip tuntap add %[1]s mode tap; ip link set %[1]s master %s up", name, Bridge)
	return name
}

func (s *Segment) port() netlink.LinkAttrs {
	s.t.Helper()
	bridge, err := s.Switch.Netlink().LinkByName(Bridge)
	must(s.t, err)
	return netlink.LinkAttrs{
		Name: fmt.Sprint("port", s.lastPort.Add(1)), MasterIndex: bridge.Attrs().Index,
		MTU: jumboMTU, Flags: net.FlagUp, TxQLen: -1,
	}
}
