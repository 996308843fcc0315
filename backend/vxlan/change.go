package vxlan

import (
	"github.com/vishvananda/netlink"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/subnet"
)

// interimVNI is the highest that fits the name of an IPv6 device.
const interimVNI = 9999

func (v *vxlan) Format() backend.Format {
	return backend.Format{VNI: v.vni, Port: v.port, DirectRouting: v.directRouting}
}

// Conflicts is true of another port on the same VNI, since that names the device.
func (v *vxlan) Conflicts(running backend.Backend) bool {
	other, ok := running.(*vxlan)
	return ok && other.vni == v.vni && other.port != v.port
}

func (v *vxlan) Interim() backend.Backend {
	interim := *v
	if interim.vni = interimVNI; v.vni == interimVNI {
		interim.vni--
	}
	return &interim
}

// FormatOf returns what a lease in Flannel's format tells: the VNI, and for this
// node's own the port of its device. What is unknown is zero.
func FormatOf(lease subnet.Lease, host *kernel.Host) backend.Format {
	format := backend.Format{Type: "vxlan"}
	for _, family := range subnet.Families {
		data, err := parseLeaseData(lease.Endpoints[family].Data)
		if err != nil {
			continue
		}
		format.VNI = data.VNI
		existing, _ := host.Interface(deviceName(data.VNI, family))
		if link, exists := existing.Link.(*netlink.Vxlan); exists {
			format.Port = link.Port
		}
	}
	return format
}
