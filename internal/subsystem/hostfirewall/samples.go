package hostfirewall

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/linux/verdict"
	"twill/internal/model"
	"twill/subnet"
)

// A sample is a packet that must pass, with words for it and for its cure.
type sample struct {
	packet                     verdict.Packet
	traffic, accept, firewalld string
}

const sampleSourcePort, sampleDestPort = 40000, 443

// outside holds addresses that are reserved for examples.
var outside = [2]netip.Addr{netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("2001:db8::1")}

func podSamples(node model.Node, tunnels []model.Tunnel, peer subnet.Lease) []sample {
	firstPod := func(pods netip.Prefix) netip.Addr { return subnet.Gateway(pods).Addr().Next() }
	var samples []sample
	for _, family := range node.Families() {
		networks := node.Networks.Of(family)
		add := func(traffic string, from, to netip.Addr, in, out string) {
			samples = append(samples, sample{
				packet: verdict.Packet{
					Point: nft.Forward, Protocol: unix.IPPROTO_TCP, In: in, Out: out,
					Source: netip.AddrPortFrom(from, sampleSourcePort), Dest: netip.AddrPortFrom(to, sampleDestPort),
				},
				traffic:   family.String() + " traffic " + traffic,
				accept:    "traffic from and to " + networks.String(),
				firewalld: "--zone=trusted --add-source=" + strings.ReplaceAll(networks.String(), ",", " --add-source="),
			})
		}
		local, nic := firstPod(node.Subnets[family]), node.Underlay[family].Interface
		add("from pods to the outside", local, outside[family], kernel.PodBridge, nic)
		if pods := peer.Endpoints[family].Subnet; pods.IsValid() {
			device := cmp.Or(deviceFor(tunnels, family), nic)
			add("from pods to other nodes' pods", local, firstPod(pods), kernel.PodBridge, device)
			add("from other nodes' pods to pods", firstPod(pods), local, device, kernel.PodBridge)
		}
	}
	return samples
}

// deviceFor returns the tunnel device that most likely carries a family.
func deviceFor(tunnels []model.Tunnel, family subnet.Family) (device string) {
	for _, tunnel := range tunnels {
		if device == "" || tunnel.Family == family {
			device = tunnel.Device
		}
	}
	return device
}

func tunnelSamples(node model.Node, tunnels []model.Tunnel, peer subnet.Lease) []sample {
	var samples []sample
	for _, tunnel := range tunnels {
		underlay, remote := node.Underlay[tunnel.Family], peer.Endpoints[tunnel.Family].PublicIP
		if !underlay.Valid() || !remote.IsValid() {
			continue
		}
		firewalld := fmt.Sprintf("--add-protocol=%d", tunnel.Protocol)
		if tunnel.Protocol == unix.IPPROTO_UDP {
			firewalld = fmt.Sprintf("--add-port=%d/udp", tunnel.Port)
		}
		add := func(direction string, packet verdict.Packet, from, to netip.Addr) {
			packet.Protocol, packet.Source, packet.Dest = tunnel.Protocol, netip.AddrPortFrom(from, sampleSourcePort), netip.AddrPortFrom(to, tunnel.Port)
			samples = append(samples, sample{packet, fmt.Sprintf("the %s tunnel %s other nodes", tunnel.Family, direction), tunnel.String() + " " + direction + " the nodes", firewalld})
		}
		add("from", verdict.Packet{Point: nft.Input, In: underlay.Interface}, remote, underlay.Address)
		add("to", verdict.Packet{Point: nft.Output, Out: underlay.Interface}, underlay.Address, remote)
	}
	return samples
}
