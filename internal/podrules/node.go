package podrules

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
)

// serviceLinks are where kube-proxy in IPVS mode, and kube-router, put the
// Services' addresses. The kernel then takes those for the node's own.
var serviceLinks = []string{"kube-ipvs0", "kube-dummy-if"}

// IsServiceLink reports whether a link holds Services' addresses.
func IsServiceLink(name string) bool { return slices.Contains(serviceLinks, name) }

// settings is what shapes the chains that all pods share.
type settings struct {
	// marks holds the bits of the packet mark that ask for masquerading.
	marks uint32
	// listed confines host ports to addresses. A list of the node's, unlike one of
	// the Services', is short, and is safe while no agent keeps it up to date.
	listed    bool
	addresses []netip.Addr
}

func markOf(e cnistate.RuleEntry) uint32 { return cmp.Or(e.Mark, 1<<DefaultMarkBit) }

func marksOf(entries []cnistate.RuleEntry) (marks uint32) {
	for _, e := range entries {
		if len(e.Ports) > 0 {
			marks |= markOf(e)
		}
	}
	return cmp.Or(marks, 1<<DefaultMarkBit)
}

func readSettings(entries []cnistate.RuleEntry) (s settings, err error) {
	s.marks = marksOf(entries)
	if s.listed, err = hasServiceLink(); s.listed {
		s.addresses, err = nodeAddresses()
	}
	return s, err
}

func hasServiceLink() (bool, error) {
	links, err := openLinkProbe()
	if err != nil {
		return false, err
	}
	defer links.close()
	return slices.ContainsFunc(serviceLinks, func(name string) bool { return !links.gone(name) }), nil
}

// nodeAddresses returns the node's addresses, without those that are only a Service's.
func nodeAddresses() (addresses []netip.Addr, err error) {
	// Addresses come first, so that the links found after them explain them all.
	all, err := kernel.Dump(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("list the node's addresses: %w", err)
	}
	services := map[int]bool{}
	for _, name := range serviceLinks {
		if link, err := kernel.FindLink(new(netlink.Handle), name); err != nil {
			return nil, err
		} else if link != nil {
			services[link.Attrs().Index] = true
		}
	}
	for _, address := range all {
		if addr := kernel.Addr(address.IP); !services[address.LinkIndex] && (addr.Is4() || addr.IsGlobalUnicast()) {
			addresses = append(addresses, addr)
		}
	}
	return addresses, nil
}

// A linkProbe asks for links by ioctl, which unlike netlink does not queue behind other pods' changes.
type linkProbe int

func openLinkProbe() (linkProbe, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	return linkProbe(fd), os.NewSyscallError("socket", err)
}

func (p linkProbe) close() { _ = unix.Close(int(p)) }

func (p linkProbe) gone(name string) bool {
	request, err := unix.NewIfreq(name)
	return name != "" && err == nil && errors.Is(unix.IoctlIfreq(int(p), unix.SIOCGIFINDEX, request), unix.ENODEV)
}
