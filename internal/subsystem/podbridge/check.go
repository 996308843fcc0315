package podbridge

import (
	"context"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink"

	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/status"
	"twill/internal/subsystem"
)

// Check sees that the pods can be reached, and that there are addresses for more.
func (*podBridge) Check(_ context.Context, node *subsystem.Examination) []status.Check {
	if len(node.Subnets) == 0 {
		return nil
	}
	return []status.Check{checkPorts(node), checkAddresses(node)}
}

func checkPorts(node *subsystem.Examination) status.Check {
	const check = "bridge"
	records, _ := cnistate.Attachments() // What cannot be read cannot be checked.
	pods := 0
	for _, record := range records {
		veth, err := netlink.LinkByIndex(record.HostIndex)
		if err != nil || len(record.Addresses) == 0 || !node.IsLocal(record.Addresses[0].Addr()) {
			continue
		}
		pods++
		bridge, exists := node.Host.Interface(record.Bridge)
		if !exists || veth.Attrs().MasterIndex != bridge.Index {
			return status.Failed(check, "the pod at %s is not on %s any more; restart it", record.Addresses[0].Addr(), record.Bridge)
		}
		for _, address := range record.Addresses {
			if !kernel.RoutesTo(address.Addr(), bridge.Index) {
				return status.Failed(check, "%s is down or has lost its route, so the pod at %s is cut off; "+
					"a running agent puts it back at once, so see `twill status`", bridge.Name, address.Addr())
			}
		}
	}
	return status.Checked(check, fmt.Sprintf("every pod is attached (%d)", pods))
}

func checkAddresses(node *subsystem.Examination) status.Check {
	var found, faults []string
	for _, own := range node.Subnets {
		found = append(found, own.Range.String()+" has "+own.Usage())
		if own.Size > 0 && own.Used >= own.Size-own.Size/10 {
			faults = append(faults, fmt.Sprintf("the range %s is nearly full (%d of %d addresses), and then no pod can start; "+
				"lower the kubelet's maxPods, or give nodes larger podCIDRs", own.Range, own.Used, own.Size))
		}
	}
	return status.Checked("addresses", strings.Join(found, ", "), faults...)
}
