package vxlan

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"twill/internal/linux/kernel"
)

// A flow's hash picks the source port of the tunnel's packets, and each port in use
// costs both nodes a conntrack entry. These are plenty to spread flows over a
// network's paths and a NIC's queues. Linux would take 28,000, and so make three
// entries for nearly every short connection. A device that is adopted keeps its own.
const (
	firstSourcePort = 49152 // As RFC 7348 recommends.
	sourcePorts     = 1024
)

// device is the kernel.Kind of a VXLAN device.
type device struct {
	vni, port     int
	gbp, learning bool
	parent        int
	source        netip.Addr
}

func (d device) Template(attrs netlink.LinkAttrs) netlink.Link {
	return &netlink.Vxlan{
		LinkAttrs: attrs, VxlanId: d.vni, Port: d.port, GBP: d.gbp, Learning: d.learning,
		VtepDevIndex: d.parent, SrcAddr: d.source.AsSlice(),
		PortLow: firstSourcePort, PortHigh: firstSourcePort + sourcePorts,
	}
}

func (d device) Mismatch(existing netlink.Link) string {
	link, ok := existing.(*netlink.Vxlan)
	if !ok {
		return "of type " + existing.Type()
	}
	found := device{
		vni: link.VxlanId, port: link.Port, gbp: link.GBP, learning: link.Learning,
		parent: link.VtepDevIndex, source: kernel.Addr(link.SrcAddr),
	}
	// Flannel leaves the source to the kernel on some nodes. That works, and a
	// new device would cost packets.
	if !found.source.IsValid() {
		found.source = d.source
	}
	if found == d {
		return ""
	}
	return fmt.Sprintf("set up with VNI %d, port %d, source %s, parent index %d, GBP %t and learning %t",
		found.vni, found.port, found.source, found.parent, found.gbp, found.learning)
}
