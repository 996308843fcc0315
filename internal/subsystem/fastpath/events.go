package fastpath

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// maxDoubts is where reading every link becomes cheaper than reading each.
const maxDoubts = 64

// linkEvents collects the interfaces whose settings, qdiscs or filters may have changed.
type linkEvents struct {
	mu      sync.Mutex
	doubted map[int]bool
	all     bool
}

func (e *linkEvents) doubt(index int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.doubted == nil {
		e.doubted = map[int]bool{}
	}
	if e.all = e.all || len(e.doubted) == maxDoubts; !e.all {
		e.doubted[index] = true
	}
}

func (e *linkEvents) doubtAll() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.all = true
}

func (e *linkEvents) pending() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.all || len(e.doubted) > 0
}

func (e *linkEvents) take() (doubted []int, all bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	doubted, all = slices.Collect(maps.Keys(e.doubted)), e.all
	e.doubted, e.all = nil, false
	return doubted, all
}

// watch collects until ctx ends, and calls deleted as soon as a link is.
func (e *linkEvents) watch(ctx context.Context, deleted func()) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_TC)
	if err != nil {
		return fmt.Errorf("subscribing to link and tc events: %w", err)
	}
	context.AfterFunc(ctx, socket.Close)
	e.doubtAll()
	for ctx.Err() == nil {
		messages, _, err := socket.Receive()
		if err != nil { // The socket overflowed.
			e.doubtAll()
			deleted()
		}
		for _, message := range messages {
			// Both ifinfomsg and tcmsg have the index in their second word.
			if len(message.Data) >= 8 {
				e.doubt(int(int32(binary.NativeEndian.Uint32(message.Data[4:]))))
			}
			if message.Header.Type == unix.RTM_DELLINK {
				deleted()
			}
		}
	}
	return nil
}
