package bridge

import (
	"cmp"
	"fmt"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"twill/internal/cni"
	"twill/internal/cni/ipam"
	"twill/internal/cni/sandbox"
	"twill/internal/linux/kernel"
	"twill/internal/podrules"
)

// Check implements cni.Plugin.
func (p Plugin) Check(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	pod, err := sandbox.Open(call.Netns)
	if err != nil {
		return err
	}
	defer pod.Close()
	node, err := kernel.Netlink()
	if err != nil {
		return err
	}
	defer node.Close()

	inner, err := pod.Verify(call, "veth")
	if err != nil {
		return err
	}
	port, err := node.LinkByIndex(inner.Attrs().ParentIndex)
	if err != nil {
		return fmt.Errorf("find the node's end of %s: %w", call.IfName, err)
	}
	if err := cmp.Or(checkPort(node, c, call.Previous, port), checkGateways(node, c, call), ipam.Do(cni.Plugin.Check, call)); err != nil {
		return err
	}
	if port.Attrs().Name != call.HostVeth() {
		return nil // The reference plugin made the pod, and its rules.
	}
	return podrules.Check(p.rulesOf(call, c, call.Previous))
}

func checkPort(node *netlink.Handle, c *Config, result *current.Result, port netlink.Link) error {
	macs := map[string]string{}
	for _, reported := range result.Interfaces {
		if reported.Sandbox == "" {
			macs[reported.Name] = reported.Mac
		}
	}
	name := port.Attrs().Name
	portMAC, reported := macs[name]
	bridge, err := findBridge(node, c.Bridge)
	switch {
	case err != nil:
		return err
	case bridge == nil:
		return fmt.Errorf("bridge %s is gone", c.Bridge)
	case !reported:
		return fmt.Errorf("the pod's interface leads to %s, which is not in the result", name)
	case port.Attrs().MasterIndex != bridge.Index:
		return fmt.Errorf("%s is not a port of bridge %s", name, c.Bridge)
	case c.PromiscMode && bridge.Promisc == 0:
		return fmt.Errorf("bridge %s is not promiscuous", c.Bridge)
	}
	bridgeMAC := ""
	if c.IsGateway {
		bridgeMAC = macs[c.Bridge]
	}
	err = cmp.Or(sandbox.VerifyLink(port, "veth", portMAC), sandbox.VerifyUp(port), sandbox.VerifyLink(bridge, "bridge", bridgeMAC), sandbox.VerifyUp(bridge))
	if err != nil {
		return err
	}
	flags, err := kernel.Dump(func() (netlink.Protinfo, error) { return node.LinkGetProtinfo(port) })
	switch {
	case err != nil:
		return fmt.Errorf("read the settings of port %s: %w", name, err)
	case c.HairpinMode && !flags.Hairpin:
		return fmt.Errorf("port %s is not in hairpin mode", name)
	case c.PortIsolation && !flags.Isolated:
		return fmt.Errorf("port %s is not isolated", name)
	}
	return nil
}

func checkGateways(node *netlink.Handle, c *Config, call *cni.Call) error {
	_, addresses := call.PodInterface(call.Previous)
	if !c.IsGateway || len(addresses) == 0 {
		return nil
	}
	link, err := node.LinkByName(c.gatewayName())
	if err != nil {
		return fmt.Errorf("find the gateway %s: %w", c.gatewayName(), err)
	}
	return sandbox.VerifyAddresses(node, link, gatewaysOf(addresses))
}
