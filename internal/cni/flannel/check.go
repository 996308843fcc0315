package flannel

import (
	"cmp"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"

	"twill/internal/cni"
	"twill/internal/cni/bandwidth"
	"twill/internal/cni/portmap"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
)

// Check implements cni.Plugin.
//
// CRI-O replaces a pod that fails CHECK, and Flannel's plugin passes them all. A pod
// may move its address or its routes on purpose, and the agent repairs the node's
// side. So a difference is only a warning, unless the pod is cut off for good.
func (Plugin) Check(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	s, err := cnistate.FindDelegate(c.DataDir, call.ID)
	if err == nil {
		err = c.compare(call, s)
	}
	if err == nil || c.StrictCheck || s.IsBridge() && unplugged(call) {
		return err
	}
	call.Warn("container %s differs from its ADD: %v", call.Container, err)
	return nil
}

// unplugged reports whether the pod's port is gone, or is on no bridge.
func unplugged(call *cni.Call) bool {
	name := call.HostVethIn(call.Previous)
	if name == "" {
		return false
	}
	port, err := kernel.FindLink(new(netlink.Handle), name)
	return err == nil && (port == nil || port.Attrs().MasterIndex == 0)
}

// compare asks the delegate, and then looks at the host ports and the limits.
func (c *Config) compare(call *cni.Call, s cnistate.Delegate) error {
	if s.Config == nil {
		return cni.Errorf(types.ErrUnknownContainer, "interface %s of container %s is not attached: %s is missing or damaged", call.IfName, call.Container, s.Path)
	}
	previous, err := withNextHops(call)
	if err != nil {
		return err
	}
	cni.Set(s.Config, "cniVersion", call.Version)
	cni.Set(s.Config, "prevResult", previous)
	plugin, inner := c.delegation(call, s.Config, nil)
	if err := plugin.Check(inner); err != nil {
		return err
	}
	// The ports of a pod from before twill are in the reference plugin's rules.
	ports, err := portmap.Requested(call)
	if err != nil || s.Foreign() {
		return err
	}
	limits, err := bandwidth.Requested(call)
	return cmp.Or(err, ports.Check(call), limits.Check(call))
}

// withNextHops returns the previous result with each route's gateway spelt out.
// Older reference plugins take a route that names none for one that must have
// none, and CRI-O ends a pod that fails CHECK.
func withNextHops(call *cni.Call) (types.Result, error) {
	result := *call.Previous
	_, addresses := call.PodInterface(&result)
	result.Routes = nil
	for _, route := range call.Previous.Routes {
		route = route.Copy()
		route.GW = sandbox.NextHop(route, addresses)
		result.Routes = append(result.Routes, route)
	}
	return result.GetAsVersion(call.Version)
}
