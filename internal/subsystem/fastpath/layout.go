package fastpath

import (
	"fmt"
	"net/netip"
	"slices"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/endpoints"
	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
)

// A layout is all that the fast path knows of the node. Peers are not in it.
type layout struct {
	// These are indexed by family.
	networks [2]netip.Prefix
	tunnels  [2]tunnel
	// unused holds the indexes of the VXLAN devices while the backend changes.
	unused []int
	// underlays holds interface indexes, or zero.
	underlays [2]int
	// bridges holds the indexes of the pods' bridges.
	bridges []int
	// bridgedUnderlay says that an underlay is itself a bridge.
	bridgedUnderlay bool
}

// A tunnel is a VXLAN device, or zero.
type tunnel struct {
	name  string
	index int
	port  uint16
	// firstPort and lastPort are zero unless it has source ports of its own.
	firstPort, lastPort uint16
}

// sourcePorts returns the range that the device picks from. The programs check
// it against what they see, and leave the wrapping to the device if it is wrong.
func (t tunnel) sourcePorts() (first, last uint16) {
	if t.firstPort < t.lastPort {
		return t.firstPort, t.lastPort
	}
	text, _ := sysctl.Proc.Read("net/ipv4/ip_local_port_range")
	_, _ = fmt.Sscan(text, &first, &last)
	return first, last
}

// offloads reports whether the device may leave checksums and segmenting to the
// NIC. People turn that off where the NIC gets them wrong inside a tunnel.
func (t tunnel) offloads() bool {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(socket)
	// The ethtool library takes a mebibyte to read one feature.
	value := &struct{ command, on uint32 }{command: unix.ETHTOOL_GTXCSUM}
	request := struct {
		name  [unix.IFNAMSIZ]byte
		value unsafe.Pointer
		_     [16]byte
	}{value: unsafe.Pointer(value)}
	copy(request.name[:], t.name)
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request)))
	return errno == 0 && value.on != 0
}

// layoutOf picks one VXLAN device for each family. While the backend changes there
// may be two, which the programs cannot tell apart, so it picks none.
func layoutOf(pass *model.Pass) layout {
	l := layout{bridges: endpoints.PodBridges(pass.Host, pass.Node.Subnets)}
	for family, own := range pass.Node.Subnets {
		for _, network := range pass.Config.Networks {
			if network.Contains(own.Addr()) {
				l.networks[family] = network
			}
		}
	}
	for _, t := range pass.Plan.Tunnels {
		device, _ := pass.Host.Interface(t.Device)
		if vxlan, found := device.Link.(*netlink.Vxlan); found && pass.Plan.Changing {
			l.unused = append(l.unused, device.Index)
		} else if found {
			l.tunnels[t.Family] = tunnel{t.Device, device.Index, t.Port, uint16(vxlan.PortLow), uint16(vxlan.PortHigh)}
		}
	}
	for family, u := range pass.Node.Underlay {
		if u.Valid() {
			l.underlays[family] = u.Index
		}
	}
	l.bridgedUnderlay = slices.ContainsFunc(pass.Host.Interfaces, func(i kernel.Interface) bool {
		return i.Link.Type() == "bridge" && l.hasUnderlay(i.Index)
	})
	return l
}

func (l layout) tunnelPorts() (ports []uint16) {
	for _, t := range l.tunnels {
		if t.index != 0 {
			ports = append(ports, t.port)
		}
	}
	return ports
}

func (l layout) hasTunnel(index int) bool {
	return slices.ContainsFunc(l.tunnels[:], func(t tunnel) bool { return t.index == index })
}

func (l layout) hasUnderlay(index int) bool { return slices.Contains(l.underlays[:], index) }

func (l layout) equal(other layout) bool {
	return l.networks == other.networks && l.tunnels == other.tunnels && l.bridgedUnderlay == other.bridgedUnderlay &&
		l.underlays == other.underlays && slices.Equal(l.unused, other.unused) && slices.Equal(l.bridges, other.bridges)
}
