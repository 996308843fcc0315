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

func tcSubscribe(updates chan<- tcEvent, done <-chan struct{}) error {
	return subscribe(updates, done, nl.SizeofTcMsg, func(message []byte) tcEvent {
		return tcEvent(int32(binary.NativeEndian.Uint32(message[4:])))
	}, unix.RTNLGRP_TC)
}
