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
// know, else that of a device left by Flannel, else a new one. It refuses to
// leave the VNI or the port on which peers expect this node.
func (v *vxlan) identity(family subnet.Family, found backend.Found) (kernel.MAC, error) {
	mac := v.fresh[family]
	existing, _ := found.Host.Interface(v.devices[family])
	link, exists := existing.Link.(*netlink.Vxlan)
	if exists {
		mac = kernel.MAC(link.HardwareAddr)
	}
	published, err := parseLeaseData(found.Lease.Endpoints[family].Data)
	switch {
	case err != nil:
		return mac, nil // The node has published nothing that binds it.
	case found.AllowChange:
	case published.VNI != 0 && published.VNI != v.vni:
		return mac, backend.RefuseChange("VNI", fmt.Sprint(published.VNI), fmt.Sprint(v.vni))
	case exists && link.Port != v.port:
		return mac, backend.RefuseChange("Port", fmt.Sprint(link.Port), fmt.Sprint(v.port))
	}
	return published.MAC, nil
}

func randomMAC() kernel.MAC {
	var mac kernel.MAC
	_, _ = rand.Read(mac[:]) // It never fails.
	mac[0] = mac[0]&^1 | 2   // One device's, and locally administered.
	return mac
}
