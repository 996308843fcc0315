package endpoints

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/model"
)

// identify returns the endpoint behind a link, if the link is a pod's port.
func (t *Table) identify(link netlink.Link, files *pluginFiles) (endpoint model.Endpoint, found bool, err error) {
	if link.Type() != "veth" {
		return endpoint, false, nil
	}
	attrs := link.Attrs()
	endpoint = model.Endpoint{Port: attrs.Index, PortName: attrs.Name, BridgeIndex: attrs.MasterIndex}
	record, err := files.record(attrs.Name)
	if err != nil {
		return endpoint, false, err
	}
	if record.HostIndex == attrs.Index {
		endpoint.Recorded, endpoint.Routed, endpoint.Bridge, endpoint.Pod = true, record.Routed, record.Bridge, model.Pod(record.Pod)
		mac, _ := net.ParseMAC(record.MAC)
		setPodEnd(&endpoint, mac, record.Addresses)
		return endpoint, true, nil
	}

	if !slices.Contains(t.bridges, attrs.MasterIndex) {
		return endpoint, false, nil
	}
	bridge := slices.IndexFunc(t.host.Interfaces, func(i kernel.Interface) bool { return i.Index == attrs.MasterIndex })
	endpoint.Bridge = t.host.Interfaces[bridge].Name
	if !files.resultsRead {
		t.results, files.resultsRead = readResults(t.results), true
	}
	for _, r := range t.results {
		if slices.Contains(r.links, attrs.Name) && len(r.addresses) > 0 {
			endpoint.Cached, endpoint.Pod = true, r.pod
			mac, _ := net.ParseMAC(r.mac)
			setPodEnd(&endpoint, mac, r.addresses)
			return endpoint, true, nil
		}
	}
	if attrs.NetNsID >= 0 && attrs.RawFlags&unix.IFF_LOWER_UP != 0 {
		mac, addresses, err := readPeer(attrs)
		// EINVAL says that the namespace has gone.
		if err != nil && !kernel.IsGone(err) && !errors.Is(err, unix.EINVAL) {
			return endpoint, false, fmt.Errorf("read the addresses behind %s: %w", attrs.Name, err)
		}
		setPodEnd(&endpoint, mac, addresses)
	}
	return endpoint, true, nil
}

func setPodEnd(endpoint *model.Endpoint, mac net.HardwareAddr, addresses []netip.Prefix) {
	copy(endpoint.MAC[:], mac)
	for _, address := range addresses {
		if address.Addr().IsGlobalUnicast() {
			endpoint.Addresses = append(endpoint.Addresses, address.Addr())
			endpoint.Subnets = append(endpoint.Subnets, address.Masked())
		}
	}
}
