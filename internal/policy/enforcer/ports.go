package enforcer

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"twill/internal/cni/attachment"
	"twill/internal/kernel"
	"twill/internal/policy"
	"twill/subnet"
)

// A port is the node's end of a veth pair that leads to a pod.
type port struct {
	policy.Attachment
	bridgeIndex int
	// recorded says that twill's plugin vouches for the attachment. Otherwise
	// its MAC and addresses are what the pod's interface shows, and it has no Pod.
	recorded bool
}

// errNoBridge is returned beside the ports that there are.
var errNoBridge = errors.New("policy can only be enforced on a bridge; use the bridge plugin as the delegate and restart such pods, or set --network-policy=off")

// dumpTries bounds the readings of links that other pods' arrival interrupts.
const dumpTries = 20

// readPorts returns the pods' ports, with those of their addresses that are in the node's subnets.
func readPorts(subnets subnet.Networks) (ports []port, err error) {
	for range dumpTries {
		if ports, err = readPortsOnce(subnets); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return ports, err
}

func readPortsOnce(subnets subnet.Networks) ([]port, error) {
	// Links come first: a record is complete before its link is up.
	links, err := netlink.LinkList()
	if err != nil {
		return nil, fmt.Errorf("list the node's links: %w", err)
	}
	records, err := attachment.List()
	if err != nil {
		return nil, fmt.Errorf("read the plugin's records: %w", err)
	}
	gateways, err := gatewayLinks(subnets)
	if err != nil {
		return nil, err
	}
	names, recordOf := map[int]string{}, map[string]attachment.Record{}
	for _, link := range links {
		names[link.Attrs().Index] = link.Attrs().Name
	}
	for _, record := range records {
		recordOf[record.HostVeth()] = record
	}

	var ports []port
	var unbridged error
	for _, link := range links {
		attrs := link.Attrs()
		if gateways[attrs.Index] && link.Type() == "veth" {
			unbridged = fmt.Errorf("the pods' gateway is on %s: %w", attrs.Name, errNoBridge)
		}
		p := port{Attachment: policy.Attachment{Port: attrs.Index, Bridge: names[attrs.MasterIndex]}, bridgeIndex: attrs.MasterIndex}
		switch record := recordOf[attrs.Name]; {
		case record.HostIndex == attrs.Index:
			p.adopt(record)
		case link.Type() != "veth" || !gateways[attrs.MasterIndex]:
			continue
		case attrs.NetNsID >= 0 && attrs.RawFlags&unix.IFF_LOWER_UP != 0:
			// These two errors mean that the pod is going.
			if err := p.inspect(attrs); err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.EINVAL) {
				return nil, fmt.Errorf("read the addresses behind %s: %w", attrs.Name, err)
			}
		}
		p.confine(subnets)
		ports = append(ports, p)
	}
	return ports, unbridged
}

// readArrival returns the port of a record, without a look at any other. It
// fails if the link is no longer there.
func readArrival(record attachment.Record, subnets subnet.Networks) (port, error) {
	link, err := netlink.LinkByName(record.HostVeth())
	if err != nil {
		return port{}, err
	}
	attrs := link.Attrs()
	if attrs.Index != record.HostIndex {
		return port{}, fmt.Errorf("%s has been made anew", attrs.Name)
	}
	p := port{Attachment: policy.Attachment{Port: attrs.Index}, bridgeIndex: attrs.MasterIndex}
	p.adopt(record)
	p.confine(subnets)
	return p, nil
}

func (p *port) confine(subnets subnet.Networks) {
	p.Addresses = slices.DeleteFunc(p.Addresses, func(addr netip.Addr) bool { return !subnets.Contains(addr) })
}

// gatewayLinks returns the indexes of the links that hold the pods' gateway.
func gatewayLinks(subnets subnet.Networks) (map[int]bool, error) {
	addresses, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("list the node's addresses: %w", err)
	}
	links := map[int]bool{}
	for _, address := range addresses {
		for _, own := range subnets {
			if kernel.Addr(address.IP) == subnet.Gateway(own).Addr() {
				links[address.LinkIndex] = true
			}
		}
	}
	return links, nil
}

func (p *port) adopt(record attachment.Record) {
	p.recorded, p.Bridge, p.Pod = true, record.Bridge, policy.PodID(record.Pod)
	mac, _ := net.ParseMAC(record.MAC)
	copy(p.MAC[:], mac)
	for _, prefix := range record.Addresses {
		p.Addresses = append(p.Addresses, prefix.Addr())
	}
}

// ifaTargetNetNSID is IFA_TARGET_NETNSID, which x/sys lacks.
const ifaTargetNetNSID = 10

// inspect asks the kernel about the far end of a veth pair. Naming the pod's
// namespace by its ID needs neither a path to it nor the right to enter it.
func (p *port) inspect(veth *netlink.LinkAttrs) error {
	socket, err := nl.Subscribe(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer socket.Close()
	// Without this, the kernel ignores the attributes of a dump.
	if err := unix.SetsockoptInt(socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_GET_STRICT_CHK, 1); err != nil {
		return err
	}
	ask := func(kind, flags, answer int, header nl.NetlinkRequestData, target int) ([][]byte, error) {
		request := nl.NewNetlinkRequest(kind, flags)
		request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: {Socket: socket}}
		request.AddData(header)
		request.AddData(nl.NewRtAttr(target, nl.Uint32Attr(uint32(veth.NetNsID))))
		return request.Execute(unix.NETLINK_ROUTE, uint16(answer))
	}

	linkHeader := nl.NewIfInfomsg(unix.AF_UNSPEC)
	linkHeader.Index = int32(veth.ParentIndex)
	links, err := ask(unix.RTM_GETLINK, 0, unix.RTM_NEWLINK, linkHeader, unix.IFLA_TARGET_NETNSID)
	if err != nil {
		return err
	}
	for _, link := range links {
		copy(p.MAC[:], attribute(link[unix.SizeofIfInfomsg:], unix.IFLA_ADDRESS))
	}

	addressHeader := nl.NewIfAddrmsg(unix.AF_UNSPEC)
	addressHeader.Index = uint32(veth.ParentIndex)
	addresses, err := ask(unix.RTM_GETADDR, unix.NLM_F_DUMP, unix.RTM_NEWADDR, addressHeader, ifaTargetNetNSID)
	for _, address := range addresses {
		p.Addresses = append(p.Addresses, kernel.Addr(attribute(address[unix.SizeofIfAddrmsg:], unix.IFA_ADDRESS)))
	}
	return err
}

// attribute follows a path through nested netlink attributes. It returns nil if that leads nowhere.
func attribute(data []byte, path ...uint16) []byte {
	for _, wanted := range path {
		attributes, _ := nl.ParseRouteAttr(data)
		data = nil
		for _, found := range attributes {
			if found.Attr.Type&nl.NLA_TYPE_MASK == wanted {
				data = found.Value
			}
		}
	}
	return data
}
