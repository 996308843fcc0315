package enforcer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// noLinkLocalLearn is the bit of BR_BOOLOPT_NO_LL_LEARN.
const noLinkLocalLearn = 1 << 0

// guardedBridges holds the indexes of the bridges that guard has seen to.
type guardedBridges map[int]bool

// guard stops the ports' bridges from learning MACs from link-local frames, such
// as LLDP's. No rule sees those, so a pod could claim another's MAC with one.
func (g guardedBridges) guard(ports []port) error {
	for _, p := range ports {
		if len(p.Addresses) == 0 || p.bridgeIndex == 0 || g[p.bridgeIndex] {
			continue
		}
		header := nl.NewIfInfomsg(unix.AF_UNSPEC)
		header.Index = int32(p.bridgeIndex)
		info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
		info.AddRtAttr(unix.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
		valueAndMask := slices.Repeat(nl.Uint32Attr(noLinkLocalLearn), 2)
		info.AddRtAttr(unix.IFLA_INFO_DATA, nil).AddRtAttr(unix.IFLA_BR_MULTI_BOOLOPT, valueAndMask)

		request := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
		request.AddData(header)
		request.AddData(info)
		if _, err := request.Execute(unix.NETLINK_ROUTE, 0); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("%w; run `ip link set %s type bridge no_linklocal_learn 1` on the node", err, p.Bridge)
		}
		g[p.bridgeIndex] = true
	}
	return nil
}
