package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"twill/internal/cni"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/ipam"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/podrules"
	"twill/subnet"
)

// podIndex is the place of the pod's interface in a result, after the bridge and its port.
const podIndex = 2

// An adder is an ADD under way.
type adder struct {
	Plugin
	call   *cni.Call
	config *Config
	node   *netlink.Handle
	pod    *sandbox.Sandbox
	bridge *netlink.Bridge
	port   *netlink.Veth
	result *current.Result
}

// Add implements cni.Plugin.
func (p Plugin) Add(call *cni.Call) (result *current.Result, err error) {
	a := &adder{Plugin: p, call: call}
	if a.config, err = readConfig(call); err != nil {
		return nil, err
	}
	if a.pod, err = sandbox.Open(call.Netns); err != nil {
		return nil, err
	}
	defer a.pod.Close()
	if a.node, err = kernel.Netlink(); err != nil {
		return nil, err
	}
	defer a.node.Close()

	// A repeated ADD stops here, where failing does no harm to the live pod.
	if err := a.pod.RequireFree(call.IfName); err != nil {
		return nil, err
	}
	if port, err := kernel.FindLink(a.node, call.HostVeth()); err != nil {
		return nil, err
	} else if port != nil {
		return nil, fmt.Errorf("interface %s of container %s is already attached, by %s; DEL it first", call.IfName, call.Container, call.HostVeth())
	}
	if a.bridge, err = p.ensureBridge(a.node, a.config); err != nil {
		return nil, err
	}
	// The first port would give its MAC to a bridge that was never given one.
	if a.bridge.OperState != netlink.OperUp {
		if err := pinMAC(a.node, a.bridge); err != nil {
			return nil, err
		}
	}
	if err := a.attach(); err != nil {
		return nil, errors.Join(err, p.Del(call))
	}
	return call.Extend(a.result), nil
}

// attach takes the steps in an order such that, wherever it is killed, the
// records lead GC to all that was made.
func (a *adder) attach() error {
	if !a.Recorded {
		if err := cnistate.SaveAttachment(cnistate.Attachment{ID: a.call.ID}); err != nil {
			return err
		}
	}
	inner, err := a.createPort()
	if err != nil {
		return fmt.Errorf("attach %s to bridge %s: %w", a.call.HostVeth(), a.bridge.Name, err)
	}
	if err := a.takeAddresses(inner); err != nil {
		return err
	}
	if err := a.serveAsGateway(); err != nil {
		return err
	}
	if err := a.record(inner); err != nil {
		return err
	}
	if err := podrules.Add(a.rulesOf(a.call, a.config, a.result)); err != nil {
		return err
	}
	if a.config.DisableInterface {
		return nil
	}
	// The node is the only router on a bridge of the network's own, and it advertises nothing.
	discover := sandbox.Discovery{Duplicates: a.config.EnableDAD, Routers: !a.OwnsBridge || !a.config.IsGateway}
	if err := a.pod.Configure(inner, a.result, discover); err != nil {
		return err
	}
	if err := a.awaitPort(); err != nil {
		return err
	}
	if a.config.EnableDAD {
		if err := a.pod.AwaitDAD(inner); err != nil {
			return err
		}
	}
	return a.pod.Announce(inner)
}

func newVeth(name, peerName string, mtu int) *netlink.Veth {
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.PeerName, veth.MTU = name, peerName, mtu
	// Given MACs keep udev from assigning its own.
	veth.HardwareAddr, veth.PeerHardwareAddr = randomMAC(), randomMAC()
	// A bridge with no MAC of its own takes the lowest of its ports', which this never is.
	veth.HardwareAddr[0] = 0xfe
	// By default the kernel makes a queue for each CPU, then waits while it takes away all but one.
	veth.NumTxQueues, veth.NumRxQueues = 1, 1
	return veth
}

// createPort returns the pod's end.
func (a *adder) createPort() (inner netlink.Link, err error) {
	a.port = newVeth(a.call.HostVeth(), a.call.IfName, a.config.MTU)
	a.port.MasterIndex = a.bridge.Index
	if a.config.mac != nil {
		a.port.PeerHardwareAddr = a.config.mac
	}
	if err := addPort(a.port, a.pod.Fd(), a.config); err != nil {
		return nil, err
	}
	if inner, err = a.pod.Link(a.call.IfName); err != nil {
		return nil, err
	}
	// The kernel chose the MTU, if the configuration did not.
	a.port.Index, a.port.MTU = inner.Attrs().ParentIndex, inner.Attrs().MTU
	return inner, a.config.joinVLANs(a.node, a.bridge, a.port)
}

// takeAddresses calls the address plugin, and builds the result around its answer.
func (a *adder) takeAddresses(inner netlink.Link) error {
	addresses, err := ipam.Of(a.call, hostlocal.Plugin{
		HostLink: a.port.Name,
		Scan:     func() (map[netip.Addr]bool, bool, error) { return scanAddresses(a.node, a.bridge) },
	})
	if err != nil {
		return err
	}
	if a.result, err = addresses.Add(a.call); err != nil {
		return err
	}
	a.result.Interfaces = []*current.Interface{sandbox.Describe(a.bridge, ""), sandbox.Describe(a.port, ""), sandbox.Describe(inner, a.call.Netns)}
	if !a.config.DNS.IsEmpty() {
		a.result.DNS = a.config.DNS
	}
	for _, ip := range a.result.IPs {
		ip.Interface = current.Int(podIndex)
		address := kernel.Prefix(&ip.Address)
		if ip.Gateway == nil && a.config.IsGateway {
			ip.Gateway = subnet.Gateway(address.Masked()).Addr().AsSlice()
		}
		if a.config.IsDefaultGateway {
			a.result.Routes = withDefaultRoute(a.result.Routes, address.Addr(), ip.Gateway)
		}
	}
	return nil
}

// withDefaultRoute makes sure of a default route in the family of addr.
func withDefaultRoute(routes []*types.Route, addr netip.Addr, gateway net.IP) []*types.Route {
	everywhere := netip.PrefixFrom(addr, 0).Masked()
	if slices.ContainsFunc(routes, func(r *types.Route) bool { return kernel.Prefix(&r.Dst) == everywhere && r.Table == nil }) {
		return routes
	}
	return append(routes, &types.Route{Dst: *kernel.IPNet(everywhere), GW: gateway})
}

func gatewaysOf(addresses []*current.IPConfig) []netip.Prefix {
	gateways := make([]netip.Prefix, len(addresses))
	for i, ip := range addresses {
		gateways[i] = netip.PrefixFrom(kernel.Addr(ip.Gateway), kernel.Prefix(&ip.Address).Bits())
	}
	return gateways
}

func (a *adder) serveAsGateway() (err error) {
	if !a.config.IsGateway || len(a.result.IPs) == 0 {
		return nil
	}
	var link netlink.Link = a.bridge
	if a.config.VLAN != 0 {
		if link, err = ensureVLANGateway(a.node, a.bridge, a.config); err != nil {
			return err
		}
		a.result.Interfaces = append(a.result.Interfaces, sandbox.Describe(link, ""))
	}
	return a.ensureGateways(a.node, link, gatewaysOf(a.result.IPs), a.config.ForceAddress)
}

func (a *adder) record(inner netlink.Link) error {
	args := a.call.Args
	return cnistate.SaveAttachment(cnistate.Attachment{
		ID:        a.call.ID,
		Pod:       cnistate.Pod{Namespace: args["K8S_POD_NAMESPACE"], Name: args["K8S_POD_NAME"], UID: args["K8S_POD_UID"]},
		Netns:     a.call.Netns,
		Bridge:    a.bridge.Name,
		Routed:    a.config.IsGateway,
		FixedMTU:  !a.AgentsMTU,
		HostIndex: a.port.Index,
		MAC:       inner.Attrs().HardwareAddr.String(),
		Addresses: sandbox.Prefixes(a.result.IPs),
	})
}

// awaitPort returns once the port forwards. The kernel acts on a carrier in the
// background, or at once when asked about the link.
func (a *adder) awaitPort() error {
	err := sandbox.Await("the carrier of "+a.port.Name, func() (bool, error) {
		port, err := a.node.LinkByIndex(a.port.Index)
		return err == nil && port.Attrs().OperState == netlink.OperUp, err
	})
	if err != nil || a.OwnsBridge && a.bridge.OperState == netlink.OperUp && a.bridge.MTU == a.port.MTU {
		return err
	}
	// The first port brings the bridge's own carrier, and a port may change its MTU or MAC.
	bridge, err := a.node.LinkByIndex(a.bridge.Index)
	if err != nil {
		return fmt.Errorf("look up bridge %s: %w", a.bridge.Name, err)
	}
	a.result.Interfaces[0] = sandbox.Describe(bridge, "")
	return nil
}
