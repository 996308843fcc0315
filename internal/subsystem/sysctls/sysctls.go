// Package sysctls keeps forwarding on. It leaves it on at uninstall, since other
// programs may have come to depend on it.
package sysctls

import (
	"cmp"
	"context"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
	"twill/internal/status"
	"twill/internal/subsystem"
	"twill/subnet"
)

type sysctls struct {
	subsystem.Base
	switches *sysctl.Switches
	poll     subsystem.Poll
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &sysctls{} }

func (*sysctls) Name() string { return "sysctls" }

func (s *sysctls) Start(env subsystem.Env) (bool, error) {
	s.switches = sysctl.NewSwitches(env.SysctlDir, env.Journal)
	return true, nil
}

func (s *sysctls) Sync(pass *model.Pass) error { return s.poll.Do(pass, s.turnOn) }

func (s *sysctls) turnOn(pass *model.Pass) (err error) {
	for _, family := range pass.Node.Families() {
		if family == subnet.IPv6 && !s.switches.WasOn(sysctl.Forwarding[family]) {
			s.keepAdvertisedRoutes(pass)
		}
		err = cmp.Or(err, s.switches.TurnOn(sysctl.Forwarding[family]))
	}
	return err
}

// keepAdvertisedRoutes runs before IPv6 forwarding is turned on, because that
// drops default routes learned from routers unless accept_ra is 2.
func (s *sysctls) keepAdvertisedRoutes(pass *model.Pass) {
	if on, err := s.switches.IsOn(sysctl.Forwarding[subnet.IPv6]); err != nil || on {
		return
	}
	for _, route := range pass.Host.Routes {
		name := "net/ipv6/conf/" + route.Link + "/accept_ra"
		if route.Dst.Bits() == 0 && route.Dst.Addr().Is6() {
			if accept, _ := s.switches.Read(name); accept == "1" {
				_ = s.switches.Write(name, "2") // If this fails, so does turning forwarding on, which is reported.
			}
		}
	}
}

func (*sysctls) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	var faults []string
	for _, family := range subnet.Families {
		if !node.Networks.Has(family) && (family == subnet.IPv6 || len(node.Networks) > 0) {
			continue
		}
		if on, err := sysctl.Proc.IsOn(sysctl.Forwarding[family]); !on {
			faults = append(faults, cmp.Or(err, sysctl.SwitchedOff(sysctl.Forwarding[family])).Error())
		}
		if on, err := sysctl.Proc.IsOn(sysctl.BridgeFiltering[family]); err != nil {
			faults = append(faults, err.Error())
		} else if !on && !podBridgeFilters(node.Host, family) {
			faults = append(faults, "iptables does not see traffic between pods; start the agent, or run `ip link set "+kernel.PodBridge+" type bridge nf_call_iptables 1 nf_call_ip6tables 1`")
		}
	}
	return []status.Check{status.Checked("kernel", "forwarding and bridge filtering are on", slices.Compact(faults)...)}
}

func podBridgeFilters(host *kernel.Host, family subnet.Family) bool {
	bridge, exists := host.Interface(kernel.PodBridge)
	filters, err := kernel.BridgeFilters(bridge.Index)
	return !exists || err != nil || filters[family]
}
