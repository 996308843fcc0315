package bridge

import (
	"errors"
	"net"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// addrGenModeNone is IN6_ADDR_GEN_MODE_NONE.
const addrGenModeNone = 1

// addPort makes a veth pair whose outer end is a port of its master, and up. That
// takes two requests. The netlink library needs six, and each change wakes the agent.
func addPort(veth *netlink.Veth, pod netlink.NsFd, c *Config) error {
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(unix.IFLA_INFO_KIND, nl.NonZeroTerminated("veth"))
	peer := info.AddRtAttr(unix.IFLA_INFO_DATA, nil).AddRtAttr(nl.VETH_INFO_PEER, nil)
	nl.NewIfInfomsgChild(peer, unix.AF_UNSPEC)
	for _, attribute := range append(vethEnd(veth, veth.PeerName, veth.PeerHardwareAddr), number(unix.IFLA_NET_NS_FD, int(pod))) {
		peer.AddChild(attribute)
	}
	// Were it made up, the kernel would wait out an RCU grace period on finding it without a carrier.
	outer := append(vethEnd(veth, veth.Name, veth.HardwareAddr), number(unix.IFLA_MASTER, veth.MasterIndex), info)
	if err := sendLink(unix.NLM_F_CREATE|unix.NLM_F_EXCL, 0, outer...); err != nil {
		return err
	}

	info = nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	options := info.AddRtAttr(unix.IFLA_INFO_SLAVE_DATA, nil)
	if c.HairpinMode {
		options.AddRtAttr(unix.IFLA_BRPORT_MODE, []byte{1})
	}
	if c.PortIsolation {
		options.AddRtAttr(unix.IFLA_BRPORT_ISOLATED, []byte{1})
	}
	// A port has no use for a link-local address, whose routes and probes would grow with the pods.
	families := nl.NewRtAttr(unix.IFLA_AF_SPEC, nil)
	families.AddRtAttr(unix.AF_INET6, nil).AddRtAttr(unix.IFLA_INET6_ADDR_GEN_MODE, []byte{addrGenModeNone})
	if err := sendLink(0, unix.IFF_UP, linkName(veth.Name), info, families); !errors.Is(err, unix.EAFNOSUPPORT) {
		return err
	}
	// The kernel has no IPv6, or the MTU is too small for it.
	return sendLink(0, unix.IFF_UP, linkName(veth.Name), info)
}

func vethEnd(veth *netlink.Veth, name string, mac net.HardwareAddr) []*nl.RtAttr {
	attributes := []*nl.RtAttr{
		linkName(name), nl.NewRtAttr(unix.IFLA_ADDRESS, mac),
		number(unix.IFLA_NUM_TX_QUEUES, veth.NumTxQueues), number(unix.IFLA_NUM_RX_QUEUES, veth.NumRxQueues),
	}
	if veth.MTU != 0 {
		attributes = append(attributes, number(unix.IFLA_MTU, veth.MTU))
	}
	return attributes
}

func linkName(name string) *nl.RtAttr { return nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)) }

func number(kind, value int) *nl.RtAttr { return nl.NewRtAttr(kind, nl.Uint32Attr(uint32(value))) }

// sendLink makes or changes a link, and turns some of its flags on.
func sendLink(how int, flags uint32, attributes ...*nl.RtAttr) error {
	request, link := nl.NewNetlinkRequest(unix.RTM_NEWLINK, how|unix.NLM_F_ACK), nl.NewIfInfomsg(unix.AF_UNSPEC)
	link.Flags, link.Change = flags, flags
	request.AddData(link)
	for _, attribute := range attributes {
		request.AddData(attribute)
	}
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}
