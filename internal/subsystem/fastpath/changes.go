package fastpath

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// maxNeighbors bounds what is remembered of them. One that is forgotten counts as changed once.
const maxNeighbors = 1 << 14

// A changeWatch tells whether anything has happened that may change a flow's way,
// apart from the firewall's rules. Its sockets are read when the lease is renewed, and
// wake nobody. An overflow counts as a change.
type changeWatch struct {
	routing, deletions, ipsec int
	neighbors                 map[neighborKey]string
	buffer                    []byte
}

type neighborKey struct {
	link int
	// An FDB entry has a MAC address where a neighbour has an IP address.
	ip  netip.Addr
	mac string
}

func watchChanges() (_ *changeWatch, err error) {
	w := &changeWatch{routing: -1, deletions: -1, ipsec: -1, neighbors: map[neighborKey]string{}, buffer: make([]byte, 32<<10)}
	defer func() {
		if err != nil {
			w.close()
			err = fmt.Errorf("subscribing to the kernel's events: %w", err)
		}
	}()
	w.routing, err = subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH, unix.RTNLGRP_TC, unix.RTNLGRP_NEXTHOP,
		unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE, unix.RTNLGRP_IPV4_NETCONF,
		unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE, unix.RTNLGRP_IPV6_NETCONF)
	if err != nil {
		return nil, err
	}
	const xfrmPolicies = 4
	// A kernel without the interface has no policies either.
	if w.ipsec, err = subscribe(unix.NETLINK_XFRM, xfrmPolicies); err != nil && !errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, err
	}
	if w.deletions, err = subscribe(unix.NETLINK_NETFILTER, unix.NFNLGRP_CONNTRACK_DESTROY); err != nil {
		return nil, err
	}
	// An entry that a program deleted is announced with that program's port, and one that ended by itself with zero.
	const portOffset = 12
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: portOffset},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.NLMSG_HDRLEN},
	}
	return w, unix.SetsockoptSockFprog(w.deletions, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]})
}

func subscribe(protocol int, groups ...int) (int, error) {
	socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return -1, err
	}
	err = unix.Bind(socket, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	for _, group := range groups {
		err = errors.Join(err, unix.SetsockoptInt(socket, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	return socket, err
}

func (w *changeWatch) close() {
	for _, socket := range []int{w.routing, w.deletions, w.ipsec} {
		if socket >= 0 {
			_ = unix.Close(socket)
		}
	}
}

// take reports whether anything has changed since the last call.
func (w *changeWatch) take() (changed bool, err error) {
	for _, socket := range []int{w.routing, w.deletions, w.ipsec} {
		for socket >= 0 {
			n, err := unix.Read(socket, w.buffer)
			if errors.Is(err, unix.EAGAIN) {
				break
			}
			if errors.Is(err, unix.ENOBUFS) {
				clear(w.neighbors)
			} else if err != nil {
				return true, fmt.Errorf("reading the kernel's events: %w", err)
			}
			changed = err != nil || socket != w.routing || w.matters(w.buffer[:n]) || changed
		}
	}
	return changed, nil
}

// matters is false for a neighbour that only goes through its states, as they all do all the time.
func (w *changeWatch) matters(datagram []byte) bool {
	messages, err := syscall.ParseNetlinkMessage(datagram)
	if err != nil || len(messages) != 1 || messages[0].Header.Type != unix.RTM_NEWNEIGH && messages[0].Header.Type != unix.RTM_DELNEIGH {
		return true
	}
	neighbor, err := netlink.NeighDeserialize(messages[0].Data)
	if err != nil {
		return true
	}
	key, value := neighborKey{link: neighbor.LinkIndex}, string(neighbor.HardwareAddr)
	if key.ip, _ = netip.AddrFromSlice(neighbor.IP); neighbor.Family == unix.AF_BRIDGE {
		key.ip, key.mac, value = netip.Addr{}, value, string(neighbor.IP)
	}
	known, found := w.neighbors[key]
	if messages[0].Header.Type == unix.RTM_DELNEIGH || neighbor.State == unix.NUD_FAILED || len(w.neighbors) == maxNeighbors {
		delete(w.neighbors, key)
		return true
	}
	w.neighbors[key] = value
	return !found || known != value
}
