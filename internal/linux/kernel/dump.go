package kernel

import (
	"errors"

	"github.com/vishvananda/netlink"
)

// dumpAttempts is enough for a burst of new pods, each of which interrupts a dump of links.
const dumpAttempts = 100

// Dump repeats a netlink dump until no concurrent change interrupts it.
func Dump[T any](list func() (T, error)) (found T, err error) {
	for range dumpAttempts {
		if found, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return found, err
}
