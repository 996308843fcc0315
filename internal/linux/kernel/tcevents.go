package kernel

import (
	"encoding/binary"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// A tcEvent is about the qdiscs or filters of the link with this index.
type tcEvent int

func (tcEvent) invalidates(*Kernel) staleness { return 0 }

func tcEventOf(e tcEvent) event {
	if e <= 0 { // About a shared block of filters.
		return nil
	}
	return e
}

// tcSubscribe is like the netlink package's subscriptions, which lack this one.
func tcSubscribe(updates chan<- tcEvent, done <-chan struct{}) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_TC)
	if err != nil {
		return err
	}
	go func() { <-done; socket.Close() }()
	go func() {
		defer close(updates)
		for {
			messages, _, err := socket.Receive()
			if err != nil {
				return
			}
			for _, message := range messages {
				if len(message.Data) >= nl.SizeofTcMsg {
					updates <- tcEvent(int32(binary.NativeEndian.Uint32(message.Data[4:])))
				}
			}
		}
	}()
	return nil
}
