package wireguard

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"twill/backend"
	"twill/internal/model"
	"twill/subnet"
)

// leaseData is what a node publishes about a device. Old releases of Flannel
// publish no port.
type leaseData struct {
	key  wgtypes.Key
	port uint16
}

func (d leaseData) marshal() string {
	return fmt.Sprintf(`{"PublicKey":"%s","Port":%d}`, d.key, d.port)
}

func parseLeaseData(text string) (leaseData, error) {
	var wire struct {
		PublicKey string
		Port      uint16
	}
	if err := json.Unmarshal([]byte(text), &wire); err != nil {
		return leaseData{}, fmt.Errorf("its backend data %.80q is not WireGuard's; restart its agent to publish it again", text)
	}
	key, err := parseKey(wire.PublicKey)
	if err != nil {
		return leaseData{}, fmt.Errorf("its PublicKey is %w; restart its agent to publish it again", err)
	}
	return leaseData{key: key, port: wire.Port}, nil
}

// published returns what a lease says of the device that carries one family.
func (w *wireGuard) published(lease subnet.Lease, family subnet.Family) (leaseData, error) {
	if w.mode == modeSeparate {
		return parseLeaseData(lease.Endpoints[family].Data)
	}
	if lease.Endpoints[subnet.IPv4].Subnet.IsValid() {
		return parseLeaseData(lease.Endpoints[subnet.IPv4].Data)
	}
	// With one device, Flannel publishes ListenPortV6 but listens on ListenPort.
	data, err := parseLeaseData(lease.Endpoints[subnet.IPv6].Data)
	if int(data.port) == w.ports[subnet.IPv6] {
		data.port = 0
	}
	return data, err
}

// locate returns the key and the address of the device that carries one family at a peer.
func (w *wireGuard) locate(node model.Node, peer subnet.Lease, family subnet.Family) (wgtypes.Key, netip.AddrPort, error) {
	data, err := w.published(peer, family)
	if err != nil {
		return data.key, netip.AddrPort{}, err
	}
	outer := w.outerFamilies(node, family)
	if len(outer) > 1 && prefersIPv6(node, peer) {
		outer = outer[1:]
	}
	addr, err := backend.PublicIP(peer, outer[0])
	return data.key, netip.AddrPortFrom(addr, cmp.Or(data.port, uint16(w.devices[family].port))), err
}

// prefersIPv6 makes mode auto's choice on a node with both families: IPv4,
// unless the peer has none, or only IPv6 is sure to cross the internet.
func prefersIPv6(node model.Node, peer subnet.Lease) bool {
	public := func(addr netip.Addr) bool { return addr.IsGlobalUnicast() && !addr.IsPrivate() }
	v4, v6 := peer.Endpoints[subnet.IPv4].PublicIP, peer.Endpoints[subnet.IPv6].PublicIP
	return !v4.IsValid() || !public(v4) && public(v6) && public(node.Underlay[subnet.IPv6].Public)
}
