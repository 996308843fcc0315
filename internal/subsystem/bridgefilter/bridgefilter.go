// Package bridgefilter has the pods' bridges show their frames to the IP hooks,
// which Services, host ports and policy rely on. The switch for all bridges is
// the operator's, since it also puts the guests of other bridges under FORWARD.
package bridgefilter

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

const repairKind = "bridge"

type bridgeFilter struct {
	subsystem.Base
	env      subsystem.Env
	poll     subsystem.Poll
	switches *sysctl.Switches

	// global holds the switches for all bridges.
	global [2]bool
	// filtered holds the indexes of the bridges that were last seen to filter.
	filtered map[int]bool
	// host is the reading in which all was last found right.
	host   *kernel.Host
	direct directPeers
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &bridgeFilter{filtered: map[int]bool{}} }

func (*bridgeFilter) Name() string { return "bridge filtering" }

func (b *bridgeFilter) Start(env subsystem.Env) (bool, error) {
	b.env, b.switches = env, sysctl.NewSwitches(env.SysctlDir, env.Journal)
	return true, nil
}

func (b *bridgeFilter) Sync(pass *model.Pass) error {
	b.direct.update(pass)
	moduleErr := b.poll.Do(pass, b.readSwitches)
	if pass.Host == b.host && !pass.Links.Any() && !pass.Replanned {
		return moduleErr
	}
	err := b.filterPodBridges(pass)
	if b.host = pass.Host; err != nil {
		b.host = nil
	}
	return cmp.Or(moduleErr, err)
}

func (b *bridgeFilter) readSwitches(pass *model.Pass) (err error) {
	before := b.global
	b.global = [2]bool{true, true}
	for _, family := range pass.Node.Families() {
		if b.global[family], err = b.switches.IsOn(sysctl.BridgeFiltering[family]); err != nil {
			return err
		}
	}
	if b.global != before {
		b.host = nil
	}
	b.env.Journal.Report("underlay bridge", b.checkUnderlay(pass))
	return nil
}

func (b *bridgeFilter) filterPodBridges(pass *model.Pass) (errs error) {
	known := b.filtered
	b.filtered = map[int]bool{}
	for _, link := range pass.Host.Interfaces {
		if link.Link.Type() != "bridge" || !known[link.Index] && !b.servesPods(link, pass) {
			continue
		}
		b.filtered[link.Index] = known[link.Index]
		if known[link.Index] && b.host != nil && !pass.Links.All && !slices.Contains(pass.Links.Indexes, link.Index) {
			continue
		}
		if err := b.filter(link, known[link.Index]); err == nil {
			b.filtered[link.Index] = true
		} else if !errors.Is(err, unix.ENODEV) {
			errs = cmp.Or(errs, err)
		}
	}
	return errs
}

func (b *bridgeFilter) filter(bridge kernel.Interface, isRepair bool) error {
	filters, err := kernel.BridgeFilters(bridge.Index)
	switch {
	case err != nil:
	case filters == [2]bool{true, true}:
		return nil
	case isRepair && !b.env.Journal.MayRepair(repairKind, bridge.Name):
		return journal.ErrBackingOff
	default:
		err = kernel.FilterBridge(bridge.Index)
	}
	if err != nil {
		return fmt.Errorf("turn on nf_call_iptables for %s: %w", bridge.Name, err)
	}
	if isRepair {
		b.env.Journal.Repaired(repairKind, bridge.Name, "nf_call_iptables turned off")
	}
	return nil
}

func (b *bridgeFilter) servesPods(bridge kernel.Interface, pass *model.Pass) bool {
	local := subnet.Networks(pass.Node.Subnets[:]).Contains
	if bridge.Name == kernel.PodBridge || slices.ContainsFunc(bridge.Addresses, func(p netip.Prefix) bool { return local(p.Addr()) }) {
		return true
	}
	// A bridge that is no gateway is known only by its pods, which cost more to find.
	if b.global == [2]bool{true, true} {
		return false
	}
	pods, err := pass.Endpoints()
	return err == nil && slices.ContainsFunc(pods.List, func(e model.Endpoint) bool {
		return e.BridgeIndex == bridge.Index && slices.ContainsFunc(e.Addresses, local)
	})
}
