package conntrack

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// eventBuffer holds some 10,000 events. It is a limit, and takes no memory by itself.
const eventBuffer = 8 << 20

// ErrLost says that events came faster than they were read. Reading may go on.
var ErrLost = unix.ENOBUFS

// Events reports each connection as it begins. The kernel makes such events only
// while someone listens.
type Events struct {
	file   *os.File
	socket socket
}

// Subscribe starts to gather the events.
func Subscribe() (*Events, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if err == nil {
		err = errors.Join(
			unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, eventBuffer),
			unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: 1 << (unix.NFNLGRP_CONNTRACK_NEW - 1)}))
		if err == nil {
			return &Events{file: os.NewFile(uintptr(fd), "conntrack"), socket: socket{buffer: make([]byte, datagramSize)}}, nil
		}
		err = errors.Join(err, unix.Close(fd))
	}
	return nil, fmt.Errorf("subscribe to conntrack's events: %w", err)
}

// Read waits for events, and hands them to visit. Close interrupts it.
func (e *Events) Read(visit func(Entry)) error {
	n, err := e.file.Read(e.socket.buffer)
	if err == nil {
		_, err = e.socket.dispatch(e.socket.buffer[:n], func(entry Entry) error { visit(entry); return nil })
	}
	return err
}

// Close ends the subscription.
func (e *Events) Close() error { return e.file.Close() }
