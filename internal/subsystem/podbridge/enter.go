package podbridge

import (
	"fmt"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// A podLink is a pod's veth pair, with netlink at its inner end.
type podLink struct {
	port, inner netlink.Link
	pod         *netlink.Handle
}

// settleTime is how long a pod is looked at again, since its ADD may still be adding routes.
const settleTime = 5 * time.Second

// podSockets holds, by port, netlink in each pod that a change of MTU has entered, or
// why there is none. Entering a pod changes links, which prompts another look at every
// pod, so it is tried once for each target. A socket keeps its namespace alive, so none may stay.
type podSockets map[int]podSocket

type podSocket struct {
	// handle is nil after an error, and once the pod has settled.
	handle *netlink.Handle
	err    error
	target mtuTarget
	since  time.Time
}

// settled reports whether a pod has the target, and needs no further look.
func (s podSockets) settled(port netlink.Link, target mtuTarget) bool {
	socket := s[port.Attrs().Index]
	return socket.target == target && socket.handle == nil && socket.err == nil
}

// settle closes the sockets that have done their work. No run may be under way, or have failed.
func (s podSockets) settle() {
	for index, socket := range s {
		if socket.handle != nil && time.Since(socket.since) > settleTime {
			socket.handle.Close()
			s[index] = podSocket{target: socket.target}
		}
	}
}

// link returns the veth pair that a port is part of, to take it to target.
func (s podSockets) link(port netlink.Link, target mtuTarget) (podLink, error) {
	socket := s[port.Attrs().Index]
	if socket.target != target {
		if socket.handle == nil {
			socket.handle, socket.err = enter(port.Attrs().NetNsID)
		}
		socket.target, socket.since = target, time.Now()
		s[port.Attrs().Index] = socket
	}
	if socket.err != nil {
		return podLink{}, socket.err
	}
	inner, err := socket.handle.LinkByIndex(port.Attrs().ParentIndex)
	return podLink{port: port, inner: inner, pod: socket.handle}, err
}

// keepOnly closes the sockets of all other ports.
func (s podSockets) keepOnly(ports []netlink.Link) {
	for index, socket := range s {
		if slices.ContainsFunc(ports, func(port netlink.Link) bool { return port.Attrs().Index == index }) {
			continue
		}
		if delete(s, index); socket.handle != nil {
			socket.handle.Close()
		}
	}
}

// enter needs CAP_SYS_ADMIN: netlink can read a link in another namespace, but not change it.
func enter(id int) (*netlink.Handle, error) {
	namespace, err := openNamespace(id)
	if err != nil {
		return nil, err
	}
	defer func() { _ = namespace.Close() }()
	handle, err := netlink.NewHandleAt(namespace, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("enter the pod, which needs CAP_SYS_ADMIN: %w", err)
	}
	return handle, nil
}

// openNamespace opens the network namespace that the node's links know by id.
//
// No call does that. But netlink moves a device by that id, and a TUN device gives the
// namespace that it is in. The device stays down, and ends with its file. The runtime's
// /run/netns would not do: a container sees new pods there only if /run is a shared mount.
func openNamespace(id int) (netns.NsHandle, error) {
	tun, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open /dev/net/tun, which needs the module tun: %w", err)
	}
	defer func() { _ = unix.Close(tun) }()
	device, err := unix.NewIfreq("podns%d")
	if err != nil {
		return 0, err
	}
	device.SetUint16(unix.IFF_TUN)
	if err := unix.IoctlIfreq(tun, unix.TUNSETIFF, device); err != nil {
		return 0, fmt.Errorf("make a TUN device: %w", err)
	}
	move := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	move.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	move.AddData(nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(device.Name())))
	move.AddData(nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(id))))
	if _, err := move.Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return 0, fmt.Errorf("move %s to the pod: %w", device.Name(), err)
	}
	namespace, err := unix.IoctlRetInt(tun, unix.TUNGETDEVNETNS)
	return netns.NsHandle(namespace), err
}
