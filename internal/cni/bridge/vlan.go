package bridge

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cni"
	"twill/internal/linux/kernel"
)

const (
	defaultVLAN = 1
	maxVLAN     = 4094
)

type vlanConfig struct {
	VLAN  int     `json:"vlan"`
	Trunk []trunk `json:"vlanTrunk"`
	// PreserveDefault keeps a port in the bridge's default VLAN as well.
	PreserveDefault bool `json:"preserveDefaultVlan"`
}

// A trunk is one tagged VLAN, a range of them, or both.
type trunk struct {
	ID    *int `json:"id"`
	MinID *int `json:"minID"`
	MaxID *int `json:"maxID"`
}

func (v vlanConfig) filtering() bool { return v.VLAN != 0 || len(v.Trunk) > 0 }

// tagged returns the first and last VLAN of each tagged range.
func (v vlanConfig) tagged() [][2]int {
	var ranges [][2]int
	for _, t := range v.Trunk {
		if t.ID != nil {
			ranges = append(ranges, [2]int{*t.ID, *t.ID})
		}
		if t.MinID != nil && t.MaxID != nil {
			ranges = append(ranges, [2]int{*t.MinID, *t.MaxID})
		}
	}
	return ranges
}

func (v vlanConfig) validateVLANs() error {
	if v.VLAN < 0 || v.VLAN > maxVLAN {
		return cni.Invalid("vlan", "%d is out of range; use 1 to %d, or 0 for none", v.VLAN, maxVLAN)
	}
	for _, t := range v.Trunk {
		if (t.MinID == nil) != (t.MaxID == nil) {
			return cni.Invalid("vlanTrunk", "a range needs both minID and maxID")
		}
	}
	for _, r := range v.tagged() {
		if r[0] < 1 || r[1] > maxVLAN || r[0] > r[1] {
			return cni.Invalid("vlanTrunk", "%d to %d is not a range within 1 to %d", r[0], r[1], maxVLAN)
		}
	}
	return nil
}

// joinVLANs puts a new port of the bridge in its VLANs.
func (v vlanConfig) joinVLANs(node *netlink.Handle, bridge *netlink.Bridge, port netlink.Link) error {
	if !v.filtering() {
		return nil
	}
	var errs []error
	if joined := bridge.VlanDefaultPVID; !v.PreserveDefault && joined != nil && *joined != 0 {
		errs = append(errs, node.BridgeVlanDel(port, *joined, false, false, false, true))
	}
	for _, r := range v.tagged() {
		if r[0] == r[1] {
			errs = append(errs, node.BridgeVlanAdd(port, uint16(r[0]), false, false, false, true))
		} else {
			errs = append(errs, node.BridgeVlanAddRange(port, uint16(r[0]), uint16(r[1]), false, false, false, true))
		}
	}
	errs = append(errs, node.BridgeVlanAdd(port, uint16(max(v.VLAN, defaultVLAN)), true, true, false, true))
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("set the VLANs of %s: %w", port.Attrs().Name, err)
	}
	return nil
}

// ensureVLANGateway returns the node's interface in the pod's VLAN: one end of
// a veth pair whose other end is a port of the bridge.
func ensureVLANGateway(node *netlink.Handle, bridge *netlink.Bridge, c *Config) (netlink.Link, error) {
	name := c.gatewayName()
	if len(name) >= unix.IFNAMSIZ {
		return nil, cni.Invalid("bridge", "the VLAN's gateway would be named %s, which is too long; shorten the bridge's name", name)
	}
	unlock, err := lockDevices()
	if err != nil {
		return nil, err
	}
	defer unlock()
	gateway, err := kernel.FindLink(node, name)
	if err != nil || gateway != nil && kernel.IsUp(gateway) {
		return gateway, err
	}
	// It comes up last, so one that is down may be half made.
	if gateway != nil {
		if err := kernel.DeleteLink(node, gateway); err != nil {
			return nil, err
		}
	}
	port := newVeth(fmt.Sprintf("vlan%x", []byte(randomMAC()[1:])), name, bridge.MTU)
	port.MasterIndex = bridge.Index
	if err := node.LinkAdd(port); err != nil {
		return nil, fmt.Errorf("create the VLAN's gateway %s: %w", name, err)
	}
	if gateway, err = node.LinkByName(name); err == nil {
		err = vlanConfig{VLAN: c.VLAN, PreserveDefault: c.PreserveDefault}.joinVLANs(node, bridge, port)
	}
	if err == nil {
		err = errors.Join(node.LinkSetUp(port), node.LinkSetUp(gateway))
	}
	if err != nil {
		return nil, fmt.Errorf("set up the VLAN's gateway %s: %w", name, err)
	}
	return gateway, nil
}
