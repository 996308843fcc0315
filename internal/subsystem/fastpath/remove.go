package fastpath

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/avast/retry-go/v4"
)

// Remove takes the fast path's programs and pins off the node, which leaves all
// traffic to the slow path, and returns a line for each thing that it removed.
// With dryRun it only lists them. Stop the agent first, or it attaches them again.
func Remove(bpfDir string, dryRun bool) (removed []string, err error) {
	a, err := newAttacher(bpfDir)
	if err != nil {
		return nil, err
	}
	defer a.netlink.Close()
	// A link that comes or goes interrupts the dump.
	devices, err := retry.DoWithData(func() (map[int]device, error) { return a.read(nil, true) }, retry.Attempts(5), retry.LastErrorOnly(true))
	if err != nil {
		return nil, err
	}

	remove := func(what string, do func() error) {
		if !dryRun {
			if failure := do(); failure != nil {
				err = errors.Join(err, fmt.Errorf("removing %s: %w", what, failure))
				return
			}
		}
		removed = append(removed, what)
	}
	for _, index := range slices.Sorted(maps.Keys(devices)) {
		if d := devices[index]; a.attached(d) {
			remove("the fast path's programs on "+d.link.Attrs().Name, func() error { return a.detach(d) })
		}
	}
	if _, absent := os.Stat(a.pins); absent == nil {
		remove("the fast path's pins in "+a.pins, func() error { return os.RemoveAll(a.pins) })
	}
	return removed, err
}
