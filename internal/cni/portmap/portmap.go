// Package portmap is the portmap plugin: it leads ports of the node to a pod.
package portmap

import (
	"errors"
	"fmt"
	"net/netip"

	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/cni"
	"twill/internal/cni/reference"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/podrules"
	"twill/subnet"
)

// Plugin is the portmap plugin.
type Plugin struct{ cni.Stateless }

// entry plans the mappings to the pod's first address in each family.
func (r Request) entry(call *cni.Call, result *current.Result) cnistate.RuleEntry {
	entry := cnistate.RuleEntry{ID: call.ID, Kind: cnistate.HostPortRules, HostLink: call.HostVethIn(result), Mark: r.mark}
	_, addresses := call.PodInterface(result)
	var done [2]bool
	for _, pod := range sandbox.Prefixes(addresses) {
		family := subnet.FamilyOf(pod.Addr())
		if done[family] {
			continue
		}
		done[family] = true
		for _, m := range r.Mappings {
			host := m.hostIP
			if !host.IsValid() {
				host = everywhere(pod).Addr()
			}
			if subnet.FamilyOf(host) == family {
				entry.Ports = append(entry.Ports, cnistate.HostPort{
					Protocol:    m.protocol,
					Host:        netip.AddrPortFrom(host, uint16(m.HostPort)),
					Pod:         netip.AddrPortFrom(pod.Addr(), uint16(m.ContainerPort)),
					Masqueraded: r.masqueraded(pod),
				})
			}
		}
	}
	return entry
}

func everywhere(like netip.Prefix) netip.Prefix { return netip.PrefixFrom(like.Addr(), 0).Masked() }

// masqueraded returns the clients that a pod would answer directly, and so from
// the wrong address: itself, its neighbours, and localhost.
func (r Request) masqueraded(pod netip.Prefix) []netip.Prefix {
	switch {
	case r.noSNAT:
		return nil
	case r.masqAll:
		return []netip.Prefix{everywhere(pod)}
	case pod.Addr().Is4():
		return []netip.Prefix{pod.Masked(), podrules.Loopback4}
	default:
		return []netip.Prefix{pod.Masked()}
	}
}

// Map leads the requested ports to the pod in a result. If it fails, DEL cleans up.
func (r Request) Map(call *cni.Call, result *current.Result) error {
	if len(r.Mappings) == 0 {
		return nil
	}
	entry := r.entry(call, result)
	for _, port := range entry.Ports {
		host := port.Host.Addr()
		if r.noSNAT || !host.Is4() || !host.IsUnspecified() && !host.IsLoopback() {
			continue
		}
		if link, err := linkToward(port.Pod.Addr()); err != nil {
			return err
		} else if link != "" {
			return podrules.AddWithLocalhost(entry, link)
		}
		break
	}
	return podrules.Add(entry)
}

// linkToward names the link on which the node reaches a pod directly, if there is one.
func linkToward(pod netip.Addr) (string, error) {
	node, err := kernel.Netlink()
	if err != nil {
		return "", err
	}
	defer node.Close()
	// The kernel answers "no route" with an error.
	routes, _ := node.RouteGet(pod.AsSlice())
	if len(routes) == 0 || routes[0].Gw != nil {
		return "", nil
	}
	link, err := node.LinkByIndex(routes[0].LinkIndex)
	if err != nil {
		return "", fmt.Errorf("find the node's interface toward %s: %w", pod, err)
	}
	return link.Attrs().Name, nil
}

// Add implements cni.Plugin.
func (Plugin) Add(call *cni.Call) (*current.Result, error) {
	r, err := readRequest(call)
	if err != nil {
		return nil, err
	}
	if err := r.Map(call, call.Previous); err != nil {
		return nil, errors.Join(err, podrules.Remove(call.ID, cnistate.HostPortRules))
	}
	return call.Previous, nil
}

// MappedElsewhere reports whether a pod has host ports that twill has no record
// of, and that the reference plugin may therefore have mapped.
func MappedElsewhere(call *cni.Call) bool {
	r, _ := Requested(call) // That ADD would refuse them is no matter.
	return len(r.Mappings) > 0 && !cnistate.HasRuleEntry(call.ID, cnistate.HostPortRules)
}

// Del implements cni.Plugin.
func (Plugin) Del(call *cni.Call) error {
	if MappedElsewhere(call) {
		if err := reference.RemoveRules(call.ID); err != nil {
			return err
		}
	}
	return podrules.Remove(call.ID, cnistate.HostPortRules)
}

// Check implements cni.Plugin.
func (Plugin) Check(call *cni.Call) error {
	r, err := readRequest(call)
	if err != nil {
		return err
	}
	return r.Check(call)
}

// Check fails unless the requested ports lead to the pod in the call's result.
func (r Request) Check(call *cni.Call) error {
	if err := podrules.Check(r.entry(call, call.Previous)); err != nil {
		return fmt.Errorf("host ports: %w", err)
	}
	return nil
}

// GC implements cni.Plugin.
func (Plugin) GC(call *cni.Call) error {
	return podrules.RemoveWhere(func(e cnistate.RuleEntry) bool { return e.Kind == cnistate.HostPortRules && call.Stale(e.ID) })
}
