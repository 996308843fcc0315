package vxlan

import (
	"crypto/rand"
	"encoding/json"
	"fmt"

	"github.com/vishvananda/netlink"

	"twill/backend"
	"twill/internal/linux/kernel"
	"twill/subnet"
)

// leaseData is what a node publishes about its device.
type leaseData struct {
	VNI int
	MAC kernel.MAC
}

// marshal writes Flannel's exact form, because Flannel finds its own MAC again
// by splitting the text.
func (d leaseData) marshal() string { return fmt.Sprintf(`{"VNI":%d,"VtepMAC":"%s"}`, d.VNI, d.MAC) }

func parseLeaseData(text string) (leaseData, error) {
	var wire struct {
		VNI     int
		VtepMAC string
	}
	if err := json.Unmarshal([]byte(text), &wire); err != nil {
		return leaseData{}, fmt.Errorf("its backend data %.80q is not VXLAN's; restart its agent to publish it again", text)
	}
	mac, err := kernel.ParseMAC(wire.VtepMAC)
	if err != nil {
		return leaseData{}, fmt.Errorf("its VtepMAC %w; restart its agent to publish it again", err)
	}
	return leaseData{VNI: wire.VNI, MAC: mac}, nil
}

// identity returns the MAC for a family's device: the one that peers already
// know, else that of a device left by Flannel, else a new one.
func (v *vxlan) identity(family subnet.Family, found backend.Found) kernel.MAC {
	if published, err := parseLeaseData(found.Lease.Endpoints[family].Data); err == nil {
		return published.MAC
	}
	existing, _ := found.Host.Interface(deviceName(v.vni, family))
	if link, exists := existing.Link.(*netlink.Vxlan); exists {
		return kernel.MAC(link.HardwareAddr)
	}
	return v.fresh[family]
}

func randomMAC() kernel.MAC {
	var mac kernel.MAC
	_, _ = rand.Read(mac[:]) // It never fails.
	mac[0] = mac[0]&^1 | 2   // One device's, and locally administered.
	return mac
}
