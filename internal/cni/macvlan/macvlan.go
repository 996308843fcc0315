// Package macvlan is the macvlan plugin: it gives a pod an interface with a MAC
// of its own on one of the node's.
package macvlan

import (
	"cmp"
	"errors"
	"fmt"
	"net"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"twill/internal/cni"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/ipam"
	"twill/internal/cni/sandbox"
	"twill/internal/linux/kernel"
)

const linkKind = "macvlan"

var modes = map[string]netlink.MacvlanMode{
	"":         netlink.MACVLAN_MODE_BRIDGE,
	"bridge":   netlink.MACVLAN_MODE_BRIDGE,
	"private":  netlink.MACVLAN_MODE_PRIVATE,
	"vepa":     netlink.MACVLAN_MODE_VEPA,
	"passthru": netlink.MACVLAN_MODE_PASSTHRU,
}

// Plugin is the macvlan plugin.
type Plugin struct{}

// Config is the macvlan plugin's configuration.
type Config struct {
	// Master is by default the interface of the default route.
	Master string `json:"master"`
	// MasterInPod says that Master is one of the pod's interfaces.
	MasterInPod    bool      `json:"linkInContainer"`
	Mode           string    `json:"mode"`
	MTU            int       `json:"mtu"`
	MAC            string    `json:"mac"`
	BroadcastQueue uint32    `json:"bcqueuelen"`
	DNS            types.DNS `json:"dns"`
	RuntimeConfig  struct {
		MAC string `json:"mac"`
	} `json:"runtimeConfig"`

	mac net.HardwareAddr
}

func readConfig(call *cni.Call) (*Config, error) {
	c, err := cni.Decode[Config](call)
	if err != nil {
		return nil, err
	}
	if _, known := modes[c.Mode]; !known {
		return nil, cni.Invalid("mode", "%q is not bridge, private, vepa or passthru", c.Mode)
	}
	c.mac, err = cni.ParseMAC(c.MAC, call.Args["MAC"], c.RuntimeConfig.MAC)
	return &c, err
}

// Validate implements cni.Validator.
func (Plugin) Validate(call *cni.Call) error {
	_, err := readConfig(call)
	return cmp.Or(err, ipam.Validate(call))
}

// withMaster runs work on the master, with netlink in the namespace that has it.
func (c *Config) withMaster(pod *sandbox.Sandbox, work func(*netlink.Handle, netlink.Link) error) (err error) {
	handle := pod.Handle
	if !c.MasterInPod {
		if handle, err = kernel.Netlink(); err != nil {
			return err
		}
		defer handle.Close()
	}
	master, err := c.findMaster(handle)
	if err != nil {
		return err
	}
	return work(handle, master)
}

func (c *Config) findMaster(handle *netlink.Handle) (netlink.Link, error) {
	if c.Master != "" {
		master, err := kernel.FindLink(handle, c.Master)
		if master == nil && err == nil {
			err = cni.Invalid("master", "there is no interface %q", c.Master)
		}
		return master, err
	}
	routes, err := kernel.Dump(func() ([]netlink.Route, error) { return handle.RouteList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return nil, fmt.Errorf("look for the default route: %w", err)
	}
	for _, route := range routes {
		if kernel.Prefix(route.Dst).Bits() <= 0 && route.LinkIndex > 1 {
			return handle.LinkByIndex(route.LinkIndex)
		}
	}
	return nil, cni.Invalid("master", "not set, and there is no default route to take it from; name an interface")
}

// Add implements cni.Plugin.
func (p Plugin) Add(call *cni.Call) (*current.Result, error) {
	c, err := readConfig(call)
	if err != nil {
		return nil, err
	}
	pod, err := sandbox.Open(call.Netns)
	if err != nil {
		return nil, err
	}
	defer pod.Close()
	if err := pod.RequireFree(call.IfName); err != nil {
		return nil, err
	}
	if err := c.create(call, pod); err != nil {
		return nil, errors.Join(err, removeLink(call))
	}
	addresses, err := ipam.Of(call, hostlocal.Plugin{})
	if err != nil {
		return nil, errors.Join(err, removeLink(call))
	}
	result, err := addresses.Add(call)
	if err != nil {
		return nil, errors.Join(err, removeLink(call))
	}
	if err := c.configure(call, pod, result); err != nil {
		return nil, errors.Join(err, p.Del(call))
	}
	return call.Extend(result), nil
}

// create makes the link under the attachment's own name and then renames it,
// since some kernels look for a clash of names in the node's namespace.
func (c *Config) create(call *cni.Call, pod *sandbox.Sandbox) error {
	err := c.withMaster(pod, func(handle *netlink.Handle, master netlink.Link) error {
		if limit := master.Attrs().MTU; c.MTU < 0 || c.MTU > limit {
			return cni.Invalid("mtu", "%d is out of range; the master %s carries at most %d", c.MTU, master.Attrs().Name, limit)
		}
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU, attrs.HardwareAddr = tempName(call), c.MTU, c.mac
		attrs.ParentIndex, attrs.Namespace = master.Attrs().Index, pod.Fd()
		if err := handle.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: modes[c.Mode], BCQueueLen: c.BroadcastQueue}); err != nil {
			return fmt.Errorf("create a macvlan interface on %s: %w", master.Attrs().Name, err)
		}
		return nil
	})
	if err != nil {
		return err
	}
	link, err := pod.Link(tempName(call))
	if err != nil {
		return err
	}
	if err := pod.LinkSetName(link, call.IfName); err != nil {
		return fmt.Errorf("name the pod's interface %s: %w", call.IfName, err)
	}
	return nil
}

func tempName(call *cni.Call) string { return "macv" + call.Digest()[:11] }

func (c *Config) configure(call *cni.Call, pod *sandbox.Sandbox, result *current.Result) error {
	link, err := pod.Link(call.IfName)
	if err != nil {
		return err
	}
	result.Interfaces = []*current.Interface{sandbox.Describe(link, call.Netns)}
	for _, ip := range result.IPs {
		ip.Interface = current.Int(0)
	}
	if !c.DNS.IsEmpty() {
		result.DNS = c.DNS
	}
	// The link is shared with other machines, so it is worth waiting to hear of a duplicate.
	if err := pod.Configure(link, result, sandbox.Discovery{Duplicates: true, Routers: true}); err != nil {
		return err
	}
	// The kernel announces IPv4 addresses as the link comes up, and IPv6 ones as DAD ends.
	if !sandbox.HasIPv6(result) {
		return nil
	}
	return pod.AwaitDAD(link)
}

func removeLink(call *cni.Call) error {
	remove := func(pod *sandbox.Sandbox, link netlink.Link) error {
		if link.Type() != linkKind {
			return nil // ADD failed because another network had this name in the pod.
		}
		return kernel.DeleteLink(pod.Handle, link)
	}
	return errors.Join(sandbox.WithLinkIfPresent(call.Netns, call.IfName, remove), sandbox.WithLinkIfPresent(call.Netns, tempName(call), remove))
}

// Del implements cni.Plugin.
func (Plugin) Del(call *cni.Call) error {
	// An address plugin such as dhcp needs the link to give its lease back.
	if err := ipam.Do(cni.Plugin.Del, call); err != nil {
		return err
	}
	return removeLink(call)
}

// Check implements cni.Plugin.
func (Plugin) Check(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	pod, err := sandbox.Open(call.Netns)
	if err != nil {
		return err
	}
	defer pod.Close()
	link, err := pod.Verify(call, linkKind)
	if err != nil {
		return err
	}
	if macvlan, ok := link.(*netlink.Macvlan); !ok || macvlan.Mode != modes[c.Mode] {
		return fmt.Errorf("the pod's interface %s is not in the configured mode", call.IfName)
	}
	err = c.withMaster(pod, func(_ *netlink.Handle, master netlink.Link) error {
		// The kernel hangs a macvlan whose master is one too from the device beneath both.
		if parent := link.Attrs().ParentIndex; parent != master.Attrs().Index && parent != master.Attrs().ParentIndex {
			return fmt.Errorf("the pod's interface %s is not on %s", call.IfName, master.Attrs().Name)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return ipam.Do(cni.Plugin.Check, call)
}

// GC implements cni.Plugin. The links go with their namespaces.
func (Plugin) GC(call *cni.Call) error { return ipam.Do(cni.Plugin.GC, call) }

// Status implements cni.Plugin.
func (Plugin) Status(call *cni.Call) error { return ipam.Do(cni.Plugin.Status, call) }
