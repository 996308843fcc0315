// Package bridge is the bridge plugin: it joins a pod to a Linux bridge on the
// node with a veth pair.
package bridge

import (
	"errors"
	"net/netip"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"twill/internal/atomicfile"
	"twill/internal/cni"
	"twill/internal/cni/bandwidth"
	"twill/internal/cni/ipam"
	"twill/internal/cni/reference"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/podrules"
)

// Plugin is the bridge plugin. Its fields are for a caller in the same process.
type Plugin struct {
	// OwnsBridge says that the bridge exists for this network alone, so that its
	// addresses and MTU follow the configuration.
	OwnsBridge bool
	// AgentsMTU says that the configuration's MTU is the one in subnet.env.
	AgentsMTU bool
	// Recorded says that the caller has a record that leads GC to the attachment.
	Recorded bool
	// PodNetworks are destinations to which ipMasq does not apply, beside the
	// pod's own subnet.
	PodNetworks []netip.Prefix
}

// rulesOf returns the firewall's share of an attachment.
func (p Plugin) rulesOf(call *cni.Call, c *Config, result *current.Result) cnistate.RuleEntry {
	entry := cnistate.RuleEntry{ID: call.ID, Kind: cnistate.BridgeRules, HostLink: call.HostVeth()}
	inner, addresses := call.PodInterface(result)
	if c.MACSpoofCheck {
		entry.OnlyMAC = inner.Mac
	}
	if c.IPMasq {
		entry.Masquerade, entry.Exempt = sandbox.Prefixes(addresses), p.PodNetworks
	}
	return entry
}

// Del implements cni.Plugin. It works from what it finds, not from the
// configuration, which may have changed since ADD.
func (Plugin) Del(call *cni.Call) error {
	// Deleting rules and deleting a link each wait for the kernel, and can do so together.
	rulesRemoved := make(chan error, 1)
	go func() { rulesRemoved <- podrules.Remove(call.ID, cnistate.BridgeRules, cnistate.HostPortRules) }()
	err := detach(call)
	if err := errors.Join(err, bandwidth.RemoveRequested(call), <-rulesRemoved); err != nil {
		return err
	}
	// Only now does nothing lead to the addresses.
	if err := ipam.Do(cni.Plugin.Del, call); err != nil {
		return err
	}
	return cnistate.RemoveAttachment(call.ID)
}

func detach(call *cni.Call) error {
	node, err := kernel.Netlink()
	if err != nil {
		return err
	}
	defer node.Close()
	port, err := kernel.FindLink(node, call.HostVeth())
	if err != nil {
		return err
	}
	if port != nil {
		return kernel.DeleteLink(node, port)
	}
	if _, ours, err := cnistate.LoadAttachment(call.ID); ours || err != nil {
		return err
	}
	return detachForeign(call, node)
}

// detachForeign undoes an ADD that the reference plugin may have made.
func detachForeign(call *cni.Call, node *netlink.Handle) error {
	c, err := cni.DecodeSome[struct {
		IPMasq        bool `json:"ipMasq"`
		MACSpoofCheck bool `json:"macspoofchk"`
	}](call)
	if err == nil && (c.IPMasq || c.MACSpoofCheck) {
		err = reference.RemoveRules(call.ID)
	}
	if err != nil {
		return err
	}
	return sandbox.WithLinkIfPresent(call.Netns, call.IfName, func(pod *sandbox.Sandbox, inner netlink.Link) error {
		// ADD may have failed because another network already had this name in the pod.
		port, _ := node.LinkByIndex(inner.Attrs().ParentIndex)
		if inner.Type() != "veth" || port != nil && cnistate.IsHostVeth(port.Attrs().Name) {
			return nil
		}
		return kernel.DeleteLink(pod.Handle, inner)
	})
}

// GC implements cni.Plugin.
func (p Plugin) GC(call *cni.Call) error {
	records, err := cnistate.AllAttachments()
	errs := []error{err, atomicfile.Sweep(cnistate.AttachmentDir)}
	for _, record := range records {
		if call.Stale(record.ID) {
			errs = append(errs, p.Del(call.For(record.ID)))
		}
	}
	errs = append(errs, podrules.RemoveWhere(func(e cnistate.RuleEntry) bool { return call.Stale(e.ID) }))
	// An address must stay reserved while a link that could not be deleted has it.
	if err := errors.Join(errs...); err != nil {
		return err
	}
	return ipam.Do(cni.Plugin.GC, call)
}

// Status implements cni.Plugin.
func (Plugin) Status(call *cni.Call) error { return ipam.Do(cni.Plugin.Status, call) }
