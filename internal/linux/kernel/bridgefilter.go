package kernel

import (
	"cmp"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// bridgeFilterOptions are nf_call_iptables and nf_call_ip6tables.
var bridgeFilterOptions = [2]int{unix.IFLA_BR_NF_CALL_IPTABLES, unix.IFLA_BR_NF_CALL_IP6TABLES}

func linkRequest(kind, index int) *nl.NetlinkRequest {
	request, link := nl.NewNetlinkRequest(kind, unix.NLM_F_ACK), nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Index = int32(index)
	request.AddData(link)
	return request
}

// BridgeFilters says, by family, whether a bridge shows its frames to the IP
// hooks even while the switch for all bridges is off.
func BridgeFilters(index int) (filters [2]bool, err error) {
	answers, err := linkRequest(unix.RTM_GETLINK, index).Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil || len(answers) == 0 {
		return filters, cmp.Or[error](err, unix.ENODEV)
	}
	options := attribute(attribute(answers[0][unix.SizeofIfInfomsg:], unix.IFLA_LINKINFO), unix.IFLA_INFO_DATA)
	for family, option := range bridgeFilterOptions {
		value := attribute(options, option)
		filters[family] = len(value) > 0 && value[0] != 0
	}
	return filters, nil
}

func attribute(data []byte, kind int) []byte {
	attributes, _ := nl.ParseRouteAttr(data) // What cannot be parsed is absent.
	for _, found := range attributes {
		if int(found.Attr.Type&nl.NLA_TYPE_MASK) == kind {
			return found.Value
		}
	}
	return nil
}

// FilterBridge has one bridge show its frames to the IP hooks. That takes both
// families, since pods have link-local IPv6 addresses in any cluster.
func FilterBridge(index int) error {
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(unix.IFLA_INFO_KIND, nl.NonZeroTerminated("bridge"))
	options := info.AddRtAttr(unix.IFLA_INFO_DATA, nil)
	for _, option := range bridgeFilterOptions {
		options.AddRtAttr(option, []byte{1})
	}
	request := linkRequest(unix.RTM_NEWLINK, index)
	request.AddData(info)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}
