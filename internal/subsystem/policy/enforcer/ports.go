package enforcer

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/subsystem/policy"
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
	records, err := cnistate.Attachments()
	if err != nil {
		return nil, fmt.Errorf("read the plugin's records: %w", err)
	}
	gateways, err := gatewayLinks(subnets)
	if err != nil {
		return nil, err
	}
	names, recordOf := map[int]string{}, map[string]cnistate.Attachment{}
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
func readArrival(record cnistate.Attachment, subnets subnet.Networks) (port, error) {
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

func (p *port) adopt(record cnistate.Attachment) {
	p.recorded, p.Bridge, p.Pod = true, record.Bridge, policy.PodID(record.Pod)
	mac, _ := net.ParseMAC(record.MAC)
	copy(p.MAC[:], mac)
	for _, prefix := range record.Addresses {
		p.Addresses = append(p.Addresses, prefix.Addr())
	}
}
