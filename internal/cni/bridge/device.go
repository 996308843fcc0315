package bridge

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"path/filepath"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cni"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/smallfile"
	"twill/subnet"
)

// lockDevices makes the first pods of a node take turns at setting up what they share.
func lockDevices() (func(), error) {
	return smallfile.Lock(filepath.Join(cnistate.AttachmentDir, ".lock"))
}

// randomMAC returns a locally administered unicast address.
func randomMAC() net.HardwareAddr {
	mac := binary.LittleEndian.AppendUint64(nil, rand.Uint64())[:6]
	mac[0] = mac[0]&^1 | 2
	return mac
}

func findBridge(node *netlink.Handle, name string) (*netlink.Bridge, error) {
	link, err := kernel.FindLink(node, name)
	if link == nil {
		return nil, err
	}
	bridge, ok := link.(*netlink.Bridge)
	if !ok {
		return nil, cni.Invalid("bridge", "%s exists and is a %s; name another bridge", name, link.Type())
	}
	return bridge, nil
}

func isFiltering(bridge *netlink.Bridge) bool {
	return bridge.VlanFiltering != nil && *bridge.VlanFiltering
}

// setsMTU reports whether a bridge that exists takes the configuration's MTU.
func (p Plugin) setsMTU() bool {
	return p.OwnsBridge && (!p.AgentsMTU || !smallfile.Exists(cnistate.MTUFile))
}

// ensureBridge returns the bridge, up and as configured.
func (p Plugin) ensureBridge(node *netlink.Handle, c *Config) (*netlink.Bridge, error) {
	bridge, err := findBridge(node, c.Bridge)
	if err != nil {
		return nil, err
	}
	if bridge != nil && kernel.IsUp(bridge) && (c.MTU == 0 || bridge.MTU == c.MTU || !p.setsMTU()) &&
		(!c.PromiscMode || bridge.Promisc != 0) && (!c.filtering() || isFiltering(bridge)) {
		return bridge, nil
	}
	unlock, err := lockDevices()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if err := p.setUpBridge(node, c); err != nil {
		return nil, fmt.Errorf("set up bridge %s: %w", c.Bridge, err)
	}
	if bridge, err = findBridge(node, c.Bridge); bridge == nil && err == nil {
		err = fmt.Errorf("bridge %s was deleted while the pod was being attached", c.Bridge)
	}
	return bridge, err
}

func (p Plugin) setUpBridge(node *netlink.Handle, c *Config) error {
	// A bridge takes its MAC and MTU from its ports as they come and go, unless
	// it was given a MAC and its MTU was changed. So it is born with the wrong MTU.
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = c.Bridge, randomMAC()
	if c.MTU != 0 {
		attrs.MTU = c.MTU ^ 1
	}
	err := node.LinkAdd(&netlink.Bridge{LinkAttrs: attrs})
	created := err == nil
	if !created && !errors.Is(err, unix.EEXIST) {
		return err
	}
	bridge, err := node.LinkByName(c.Bridge)
	if err != nil {
		return err
	}
	var errs []error
	if c.MTU != 0 && (created || p.setsMTU()) {
		errs = append(errs, node.LinkSetMTU(bridge, c.MTU))
	}
	// Services and policy must see traffic between the first pods, even with no agent running.
	if created && p.OwnsBridge {
		errs = append(errs, kernel.FilterBridge(bridge.Attrs().Index))
	}
	if c.PromiscMode {
		errs = append(errs, node.SetPromiscOn(bridge))
	}
	if c.filtering() {
		// Only the name goes with the change: the kernel refuses some settings that it reports.
		bare := &netlink.Bridge{LinkAttrs: netlink.LinkAttrs{Name: c.Bridge, TxQLen: -1}}
		if err := node.BridgeSetVlanFiltering(bare, true); err != nil {
			errs = append(errs, fmt.Errorf("turn on VLAN filtering, which needs a kernel with CONFIG_BRIDGE_VLAN_FILTERING: %w", err))
		}
	}
	if !kernel.IsUp(bridge) {
		// A pod must not become the node's router. And until its link-local address
		// has passed DAD, a bridge cannot find pods for the packets that it forwards.
		for _, key := range []string{"accept_ra", "accept_dad"} {
			errs = append(errs, smallfile.IgnoreAbsent(sandbox.Sysctl("net/ipv6/conf/"+c.Bridge+"/"+key, "0")))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return node.LinkSetUp(bridge)
}

// ensureGateways gives a link the gateways' addresses, and has the node forward.
func (p Plugin) ensureGateways(node *netlink.Handle, link netlink.Link, gateways []netip.Prefix, force bool) error {
	held, err := kernel.AddressesOf(link.Attrs().Index)
	if err != nil {
		return fmt.Errorf("list the addresses of %s: %w", link.Attrs().Name, err)
	}
	for _, gateway := range gateways {
		if err := sandbox.Sysctl(sysctl.Forwarding[subnet.FamilyOf(gateway.Addr())], "1"); err != nil {
			return fmt.Errorf("turn on forwarding: %w", err)
		}
		if slices.Contains(held, gateway) {
			continue
		}
		var conflicts []netip.Prefix
		for _, other := range held {
			// A link may be in many IPv6 subnets, unless it is there for one alone.
			exclusive := gateway.Addr().Is4() || p.OwnsBridge && other.Addr().IsGlobalUnicast()
			if other.Addr().Is4() == gateway.Addr().Is4() && (exclusive || other.Overlaps(gateway)) && !slices.Contains(gateways, other) {
				conflicts = append(conflicts, other)
			}
		}
		if len(conflicts) > 0 && !force && !p.OwnsBridge {
			return cni.Invalid("forceAddress", "%s already has the address %s, not %s; set this key to replace it", link.Attrs().Name, conflicts[0], gateway)
		}
		if err := cmp.Or(pinMAC(node, link), kernel.Readdress(node, link, conflicts, gateway)); err != nil {
			return err
		}
	}
	return nil
}

// pinMAC keeps the MAC that a bridge had when it was looked up from changing as its ports come and go.
func pinMAC(node *netlink.Handle, link netlink.Link) error {
	mac := link.Attrs().HardwareAddr
	// A bridge that has lost all its ports has zeros.
	if !slices.ContainsFunc(mac, func(b byte) bool { return b != 0 }) {
		mac = randomMAC()
	}
	if err := node.LinkSetHardwareAddr(link, mac); err != nil {
		return fmt.Errorf("fix the MAC of %s: %w", link.Attrs().Name, err)
	}
	link.Attrs().HardwareAddr = mac
	return nil
}
