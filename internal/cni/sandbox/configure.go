package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/smallfile"
)

// Prefixes converts a result's addresses.
func Prefixes(addresses []*current.IPConfig) []netip.Prefix {
	prefixes := make([]netip.Prefix, len(addresses))
	for i, address := range addresses {
		prefixes[i] = kernel.Prefix(&address.Address)
	}
	return prefixes
}

// HasIPv6 reports whether a result has an IPv6 address.
func HasIPv6(result *current.Result) bool {
	return slices.ContainsFunc(result.IPs, func(ip *current.IPConfig) bool { return ip.Address.IP.To4() == nil })
}

// Describe returns a link as a result lists it. Netns is empty for the node's.
func Describe(link netlink.Link, netns string) *current.Interface {
	attrs := link.Attrs()
	return &current.Interface{Name: attrs.Name, Mac: attrs.HardwareAddr.String(), Mtu: attrs.MTU, Sandbox: netns}
}

// Discovery says what an interface asks of its link in IPv6.
type Discovery struct {
	// Duplicates keeps its addresses tentative until AwaitDAD returns.
	Duplicates bool
	// Routers has it ask for advertisements. A bridge floods the first request to
	// every pod while the kernel holds the lock that the rest of ADD needs.
	Routers bool
}

// Configure gives an interface that is down a result's addresses and routes, and brings it up.
func (s *Sandbox) Configure(link netlink.Link, result *current.Result, discover Discovery) error {
	name := link.Attrs().Name
	if len(result.IPs) > 0 {
		if err := s.Do(func() error { return prepare(name, HasIPv6(result), discover) }); err != nil {
			return fmt.Errorf("prepare the pod's interface %s: %w", name, err)
		}
	}
	for _, ip := range result.IPs {
		address := &netlink.Addr{IPNet: &ip.Address}
		if !discover.Duplicates && ip.Address.IP.To4() == nil {
			address.Flags = unix.IFA_F_NODAD
		}
		if err := s.AddrAdd(link, address); err != nil {
			return fmt.Errorf("add %s to the pod's interface %s: %w", &ip.Address, name, err)
		}
	}
	if err := s.LinkSetUp(link); err != nil {
		return fmt.Errorf("bring up the pod's interface %s: %w", name, err)
	}
	for _, wanted := range result.Routes {
		route := kernelRoute(wanted, result.IPs)
		route.LinkIndex = link.Attrs().Index
		// As with the reference plugins, a later interface's route goes before an equal one.
		if err := s.RouteAddEcmp(route); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add the pod's route to %s via %s: %w", route.Dst, route.Gw, err)
		}
	}
	return nil
}

// prepare opens /proc/sys/net once, since finding it gets slower with each namespace on the node.
func prepare(name string, hasIPv6 bool, discover Discovery) error {
	const dir = sysctlDir + "net"
	sysctls, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: dir, Err: err}
	}
	defer func() { _ = unix.Close(sysctls) }()
	set := func(key, value string) error { return smallfile.WriteAt(sysctls, key, []byte(value)) }
	ipv6 := "ipv6/conf/" + name

	// IPv6's keys are absent if the kernel has none, or the MTU is too small for it.
	errs := []error{set("ipv4/conf/"+name+"/arp_notify", "1")}
	if discover.Duplicates {
		errs = append(errs, smallfile.IgnoreAbsent(set(ipv6+"/accept_dad", "1")), smallfile.IgnoreAbsent(set(ipv6+"/enhanced_dad", "1")))
	} else {
		errs = append(errs, smallfile.IgnoreAbsent(set(ipv6+"/accept_dad", "0")))
	}
	if !discover.Routers {
		errs = append(errs, smallfile.IgnoreAbsent(set(ipv6+"/router_solicitations", "0")))
	}
	if hasIPv6 {
		// Sysctl reads first, and so spares a write that would wait for other pods' changes.
		errs = append(errs, Sysctl("net/ipv6/conf/lo/disable_ipv6", "0"), Sysctl("net/"+ipv6+"/disable_ipv6", "0"),
			set(ipv6+"/keep_addr_on_down", "1"), set(ipv6+"/ndisc_notify", "1"))
	}
	return errors.Join(errs...)
}

// NextHop returns a route's gateway. Unless it names one or is on the link, that
// is the first gateway of its family.
func NextHop(route *types.Route, addresses []*current.IPConfig) net.IP {
	if route.GW != nil || route.Scope != nil && netlink.Scope(*route.Scope) >= netlink.SCOPE_LINK {
		return route.GW
	}
	for _, address := range addresses {
		if address.Gateway != nil && (address.Address.IP.To4() == nil) == (route.Dst.IP.To4() == nil) {
			return address.Gateway
		}
	}
	return nil
}

func kernelRoute(route *types.Route, addresses []*current.IPConfig) *netlink.Route {
	converted := &netlink.Route{
		Dst: &net.IPNet{IP: route.Dst.IP.Mask(route.Dst.Mask), Mask: route.Dst.Mask}, Gw: NextHop(route, addresses),
		Priority: route.Priority, MTU: route.MTU, AdvMSS: route.AdvMSS, Table: unix.RT_TABLE_MAIN,
	}
	if route.Table != nil && *route.Table != unix.RT_TABLE_UNSPEC {
		converted.Table = *route.Table
	}
	if route.Scope != nil {
		converted.Scope = netlink.Scope(*route.Scope)
	}
	return converted
}

// Announce tells the neighbours of a configured interface its MAC, with a
// gratuitous ARP and an unsolicited neighbour advertisement.
//
// Setting the MAC that it already has makes the kernel send both. A packet
// socket could too, but closing one waits out an RCU grace period, which takes
// longer than all the rest of ADD.
func (s *Sandbox) Announce(link netlink.Link) error {
	if err := s.LinkSetHardwareAddr(link, link.Attrs().HardwareAddr); err != nil {
		return fmt.Errorf("announce the pod's addresses: %w", err)
	}
	return nil
}

// AwaitDAD waits until duplicate address detection has passed on an interface.
func (s *Sandbox) AwaitDAD(link netlink.Link) error {
	return Await("duplicate address detection", func() (bool, error) {
		addresses, err := kernel.Dump(func() ([]netlink.Addr, error) { return s.AddrList(link, netlink.FAMILY_V6) })
		settled := true
		for _, address := range addresses {
			if address.Flags&unix.IFA_F_DADFAILED != 0 {
				return false, fmt.Errorf("another machine on the link has the address %s", address.IP)
			}
			settled = settled && address.Flags&unix.IFA_F_TENTATIVE == 0
		}
		return settled, err
	})
}

// Await waits for something that the kernel does in the background. It
// sleeps only if that is not done already.
func Await(what string, done func() (bool, error)) error {
	const timeout = 10 * time.Second
	// Counting only the pauses keeps a process that was starved from giving up unasked.
	pause := 50 * time.Microsecond
	for waited := time.Duration(0); waited < timeout; waited += pause {
		if ok, err := done(); ok || err != nil {
			return err
		}
		time.Sleep(pause)
		pause = min(2*pause, 20*time.Millisecond)
	}
	return fmt.Errorf("waited %s for %s", timeout, what)
}
