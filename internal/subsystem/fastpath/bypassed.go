package fastpath

import (
	"cmp"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/linux/tc"
)

// A bypassWatch finds others' traffic control on the devices that carried packets skip.
type bypassWatch struct {
	attacher *tc.Attacher
	indexes  []int
	devices  map[int]tc.Device
}

// look returns what a pods' bridge has, and what a VXLAN device has. Changed says that qdiscs may have.
func (w *bypassWatch) look(l layout, changed bool) (bridge, tunnel string, err error) {
	indexes := slices.DeleteFunc(slices.Concat(l.bridges, []int{l.tunnels[0].index, l.tunnels[1].index}), func(index int) bool { return index == 0 })
	if changed || !slices.Equal(indexes, w.indexes) {
		if w.devices, err = w.attacher.Read(kernel.LinkChanges{Indexes: indexes}); err != nil {
			return "", "", err
		}
		w.indexes = indexes
	}
	for _, index := range indexes {
		d, exists := w.devices[index]
		if !exists {
			continue
		}
		found := ""
		if w.attacher.Filtered(d) {
			found = d.Link.Attrs().Name + " has another program's tc filter"
		}
		// A tunnel's root qdisc sees every packet as it is: see programs.configure.
		if l.hasTunnel(index) {
			tunnel = cmp.Or(tunnel, found)
		} else if bridge = cmp.Or(bridge, found); d.Queued {
			bridge = cmp.Or(bridge, d.Link.Attrs().Name+" has a qdisc")
		}
	}
	return bridge, tunnel, nil
}
