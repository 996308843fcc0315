package enforcer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/model"
	"twill/internal/subsystem/policy/ruleset"
)

// noLinkLocalLearn is the bit of BR_BOOLOPT_NO_LL_LEARN.
const noLinkLocalLearn = 1 << 0

// lockedBridges holds the indexes of the bridges on which lock has succeeded.
type lockedBridges map[int]bool

// lock stops the ports' bridges from learning MACs from link-local frames, such
// as LLDP's. No rule sees those, so a pod could claim another's MAC with one.
func (l lockedBridges) lock(ports []model.Endpoint) error {
	for _, p := range ports {
		if len(p.Addresses) == 0 || p.BridgeIndex == 0 || l[p.BridgeIndex] {
			continue
		}
		if err := setNoLinkLocalLearn(p.BridgeIndex, noLinkLocalLearn); err != nil {
			return fmt.Errorf("%w; run `ip link set %s type bridge no_linklocal_learn 1` on the node", err, p.Bridge)
		}
		l[p.BridgeIndex] = true
	}
	return nil
}

// unlockBridges undoes lock, in this agent or an earlier one. The bridge table must
// still be there: it shows that policy was in force, and on which ports.
func unlockBridges(conn *nft.Conn) error {
	filtered, err := ruleset.ReadPorts(conn)
	if filtered == nil {
		return err
	}
	links, err := kernel.Dump(netlink.LinkList)
	bridges := map[int]bool{}
	for _, link := range links {
		if attrs := link.Attrs(); filtered(attrs.Name) {
			bridges[attrs.MasterIndex] = true
		}
	}
	for _, link := range links {
		if attrs := link.Attrs(); link.Type() == "bridge" && (bridges[attrs.Index] || attrs.Name == kernel.PodBridge) {
			err = errors.Join(err, setNoLinkLocalLearn(attrs.Index, 0))
		}
	}
	if err != nil {
		return fmt.Errorf("clear no_linklocal_learn on the pods' bridge: %w", err)
	}
	return nil
}

func setNoLinkLocalLearn(bridge int, value uint32) error {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(bridge)
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(unix.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	valueAndMask := slices.Concat(nl.Uint32Attr(value), nl.Uint32Attr(noLinkLocalLearn))
	info.AddRtAttr(unix.IFLA_INFO_DATA, nil).AddRtAttr(unix.IFLA_BR_MULTI_BOOLOPT, valueAndMask)

	request := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
	request.AddData(header)
	request.AddData(info)
	if _, err := request.Execute(unix.NETLINK_ROUTE, 0); !errors.Is(err, unix.ENODEV) {
		return err
	}
	return nil
}
