// Package loopback is the loopback plugin: it brings up a pod's lo.
package loopback

import (
	"fmt"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"twill/internal/cni"
	"twill/internal/cni/sandbox"
	"twill/internal/linux/kernel"
)

// device is the interface to work on, whatever CNI_IFNAME says.
const device = "lo"

// Plugin is the loopback plugin.
type Plugin struct{ cni.Stateless }

// Add implements cni.Plugin.
func (Plugin) Add(call *cni.Call) (*current.Result, error) {
	if _, err := cni.Decode[struct{}](call); err != nil {
		return nil, err
	}
	result := &current.Result{
		CNIVersion: current.ImplementedSpecVersion,
		Interfaces: []*current.Interface{{Name: device, Mac: "00:00:00:00:00:00", Sandbox: call.Netns}},
	}
	err := sandbox.WithLink(call.Netns, device, func(pod *sandbox.Sandbox, lo netlink.Link) error {
		if err := pod.LinkSetUp(lo); err != nil {
			return fmt.Errorf("bring up the pod's %s: %w", device, err)
		}
		addresses, err := kernel.Addresses(pod.Handle, lo)
		for _, address := range addresses {
			if address.Addr().IsLoopback() {
				result.IPs = append(result.IPs, &current.IPConfig{Interface: current.Int(0), Address: *kernel.IPNet(address)})
			}
		}
		return err
	})
	// Runtimes take a result's addresses for the pod's, so in a chain these stay out.
	if call.Previous != nil {
		return call.Previous, err
	}
	return result, err
}

// Del implements cni.Plugin.
func (Plugin) Del(call *cni.Call) error {
	return sandbox.WithLinkIfPresent(call.Netns, device, func(pod *sandbox.Sandbox, lo netlink.Link) error { return pod.LinkSetDown(lo) })
}

// Check implements cni.Plugin.
func (Plugin) Check(call *cni.Call) error {
	return sandbox.WithLink(call.Netns, device, func(_ *sandbox.Sandbox, lo netlink.Link) error { return sandbox.VerifyUp(lo) })
}
