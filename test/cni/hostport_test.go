package cni_test

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"twill/internal/lab"
)

func addr(text string) netip.Addr { return netip.MustParseAddr(text) }

func localhost(port int) netip.AddrPort { return at(addr("127.0.0.1"), port) }

func at(addr netip.Addr, port int) netip.AddrPort { return netip.AddrPortFrom(addr, uint16(port)) }

func TestHostPortFromEverywhere(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		plugins     []string
		brNetfilter string
	}{
		"one entry":            {[]string{flannelWithPorts}, "1"},
		"two entries":          {[]string{flannelAlone, portmapEntry}, "1"},
		"without br_netfilter": {[]string{flannelWithPorts}, "0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t)
			n.use(test.plugins...)
			n.Sysctl("net/bridge/bridge-nf-call-iptables", test.brNetfilter)
			n.Sysctl("net/bridge/bridge-nf-call-ip6tables", test.brNetfilter)
			outside := n.connect()
			p, neighbour := n.addPod(hostPort(8080)...), n.addPod()
			wantText(t, n.Sh("ip -d link show cni0"), "nf_call_iptables 1", "nf_call_ip6tables 1")
			n.Sh("ip link set cni0 type bridge nf_call_iptables 0 nf_call_ip6tables 0")
			for _, protocol := range lab.Protocols {
				n.WaitDial(protocol, localhost(8080))
				for i, addr := range n.IPs {
					wantEqual(t, "the source from outside", outside.WaitDial(protocol, at(addr, 8080)), outside.IPs[i])
					for _, client := range []*lab.Host{n.Host, p.Host, neighbour.Host} {
						client.WaitDial(protocol, at(addr, 8080))
					}
				}
			}
			// Only the node's own addresses have the port, and only its clients are masqueraded.
			wantNoAnswer(t, neighbour.Host, "tcp", at(outside.IPs[0], 8080))
			wantEqual(t, "a neighbour's source", neighbour.WaitDial("tcp", p.Echo(lab.IPv4)), neighbour.IPs[0])

			must(t, p.del())
			wantNoAnswer(t, outside, "tcp", at(n.IPs[0], 8080))
			must(t, neighbour.del())
			n.wantClean()
		})
	}
}

func TestHostPortNeedsNoFirewallProgram(t *testing.T) {
	t.Parallel()
	p := newNode(t).newPod()
	for _, command := range []string{"ADD", "DEL", "DEL"} {
		cmd := p.command("flannel", command, everything)
		cmd.Env = append(cmd.Env, "PATH=/absent")
		p.node.Must(cmd.Run)
		if command == "ADD" {
			p.node.WaitDial("tcp", localhost(8080))
		}
	}
	p.node.wantClean()
}

func TestHostPortOnOneAddress(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	n.Sh("ip address add 192.168.7.3/24 dev eth0")
	second := netip.MustParseAddr("192.168.7.3")
	bound := n.addPod(port{8080, 80, "tcp", "192.168.7.3"}, port{8081, 80, "TCP", "fd07::2"}, port{8082, 80, "tcp", "0.0.0.0"})
	bound.Serve(80)
	// Nothing listens behind this pod's port, so an answer is the other's.
	n.addPod(port{8080, 81, "tcp", ""})

	outside.WaitDial("tcp", at(second, 8080))
	wantNoAnswer(t, outside, "tcp", at(n.IPs[0], 8080))
	outside.WaitDial("tcp", at(n.IPs[1], 8081))
	wantNoAnswer(t, outside, "tcp", at(n.IPs[0], 8081))
	outside.WaitDial("tcp", at(n.IPs[0], 8082))
	wantNoAnswer(t, outside, "tcp", at(n.IPs[1], 8082))
	wantNoAnswer(t, outside, "udp", at(n.IPs[0], 8082))
}

func TestHostPortOpensNoLoopbackService(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	p, neighbour := n.addPod(port{8080, lab.EchoPort, "tcp", "127.0.0.1"}), n.addPod()
	n.WaitDial("tcp", localhost(8080))

	// These two take the node for the way to 127.0.0.1.
	for host, gateway := range map[*lab.Host]string{outside: "192.168.7.2", neighbour.Host: "10.244.1.1"} {
		host.Sysctl("net/ipv4/conf/eth0/route_localnet", "1")
		host.Sh("ip address del 127.0.0.1/8 dev lo; ip route add 127.0.0.0/8 via %s", gateway)
		wantNoAnswer(t, host, "tcp", localhost(8080))
		wantNoAnswer(t, host, "tcp", localhost(lab.EchoPort))
	}
	must(t, p.del())
	wantNoAnswer(t, neighbour.Host, "tcp", localhost(lab.EchoPort))

	// It is the guard that keeps the neighbour out.
	n.Sh("nft flush chain inet twill_cni loopback_guard")
	neighbour.WaitDial("tcp", localhost(lab.EchoPort))
}

// listen receives datagrams on a host.
func listen(t *testing.T, host *lab.Host, network, address string) (conn net.PacketConn) {
	t.Helper()
	host.Must(func() (err error) {
		conn, err = net.ListenPacket(network, address)
		return err
	})
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// deliver sends until something arrives, and returns that.
func deliver(t *testing.T, sender net.PacketConn, packet []byte, to net.Addr, receiver net.PacketConn) []byte {
	t.Helper()
	received := make([]byte, 1500)
	lab.Eventually(t, func() error {
		_, _ = sender.WriteTo(packet, to) // An earlier packet's ICMP error may surface here.
		must(t, receiver.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
		_, _, err := receiver.ReadFrom(received)
		return err
	})
	return received
}

func TestUDPFlowFollowsAReplacedPod(t *testing.T) {
	t.Parallel()
	for _, family := range lab.DualStack {
		n := newNode(t)
		outside := n.connect()
		client, to := listen(t, outside, "udp", ":5000"), net.UDPAddrFromAddrPort(at(n.IP(family), 5353))
		// Each server stays open: a child that another test has just forked would hold a closed one's port.
		var round byte
		arrivesAt := func(server net.PacketConn) {
			t.Helper()
			for round++; deliver(t, client, []byte{round}, to, server)[0] != round; {
				t.Log("passing over a datagram of an earlier round")
			}
		}
		// Another pod's port has connection tracking on before the flow starts.
		n.addPod(hostPort(8080)...)
		onNode := listen(t, n.Host, "udp", ":5353")
		arrivesAt(onNode)

		mapping := port{5353, 53, "udp", ""}
		first := n.addPod(mapping)
		arrivesAt(listen(t, first.Host, "udp", ":53"))
		// The runtime has not yet deleted the first.
		second := n.addPod(mapping)
		inSecond := listen(t, second.Host, "udp", ":53")
		arrivesAt(inSecond)
		must(t, first.del())
		arrivesAt(inSecond)
		must(t, second.del())
		arrivesAt(onNode)
	}
}

func TestSCTPHostPort(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	p := n.addPod(port{9000, 90, "sctp", ""})

	// Raw sockets, since not every kernel has SCTP's. This is an INIT chunk to port 9000.
	packet := []byte{0x13, 0x88, 0x23, 0x28, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1}
	binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
	for i, network := range []string{"ip4:132", "ip6:132"} {
		received := deliver(t, listen(t, outside, network, ""), packet, &net.IPAddr{IP: n.IPs[i].AsSlice()}, listen(t, p.Host, network, ""))
		wantEqual(t, network+": the port", binary.BigEndian.Uint16(received[2:]), 90)
	}
}

func TestPortmapMasqueradingKeys(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	n.use(flannelAlone, `{"type": "portmap", "capabilities": {"portMappings": true}, "snat": false}`)
	n.addPod(hostPort(8080)...)
	neighbour := n.addPod()
	wantEqual(t, "a neighbour's source without snat", neighbour.WaitDial("tcp", at(n.IPs[0], 8080)), neighbour.IPs[0])
	wantEqual(t, "route_localnet", n.Sh("cat /proc/sys/net/ipv4/conf/cni0/route_localnet")[:1], "0")

	n.use(flannelAlone, `{"type": "portmap", "capabilities": {"portMappings": true}, "masqAll": true, "backend": "nftables", "markMasqBit": 13}`)
	n.addPod(hostPort(8081)...)
	for i, gateway := range []string{"10.244.1.1", "fd00:244:0:1::1"} {
		wantEqual(t, "the source with masqAll", outside.WaitDial("tcp", at(n.IPs[i], 8081)).String(), gateway)
	}
}

func TestThousandsOfHostPorts(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, fivePodEnv)
	var ports []port
	for i := range 2000 {
		ports = append(ports, port{10000 + i, 20000 + i, "tcp", ""})
	}
	p := n.addPod(ports...)
	p.Serve(21999)
	n.WaitDial("tcp", localhost(11999))
	must(t, p.check())
	must(t, p.del())
	n.wantClean()
}

func TestNextPodRestoresAFlushedTable(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.addPod(hostPort(8080)...)
	for i, flush := range []string{"table inet twill_cni", "ruleset"} {
		n.Sh("nft flush %s", flush)
		n.addPod(hostPort(8081 + i)...)
		n.WaitDial("tcp", localhost(8080))
	}
}

func TestTableSurvivesSaveAndRestore(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.use(`{"type": "flannel", "capabilities": {"portMappings": true}, "strictCheck": true, "delegate": {"ipMasq": true, "macspoofchk": true}}`)
	p := n.addPod(hostPort(8080)...)
	n.Sh("nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved")
	n.WaitDial("tcp", localhost(8080))
	must(t, p.check())
}

func TestIPMasqWhereTheAgentDoesNotMasquerade(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	n.WriteFile(lab.SubnetEnvPath, strings.Replace(dualStackEnv, "true", "false", 1))
	outside := n.connect()
	// The machine outside also stands for a pod on another node.
	remote := []netip.Addr{netip.MustParseAddr("10.244.2.2"), netip.MustParseAddr("fd00:244:0:2::2")}
	outside.Sh("ip address add %s dev eth0; ip address add %s dev eth0 nodad preferred_lft 0", remote[0], remote[1])
	p, neighbour := n.addPod(), n.addPod()
	for i, family := range lab.DualStack {
		for to, want := range map[netip.Addr]netip.Addr{outside.IP(family): n.IP(family), neighbour.IP(family): p.IP(family), remote[i]: p.IP(family)} {
			wantEqual(t, fmt.Sprint("the source that ", to, " sees"), p.WaitDial("tcp", at(to, lab.EchoPort)), want)
		}
	}
	wantNoBareReset(t, p, outside)
	must(t, p.check())
	must(t, p.del())
	wantEqual(t, "the other pod's source", neighbour.WaitDial("tcp", outside.Echo(lab.IPv4)), n.IPs[0])
	must(t, neighbour.del())
	wantEqual(t, "the ruleset", strings.TrimSpace(n.Sh("nft list ruleset")), "")
}

// wantNoBareReset sends a reset that belongs to no connection, as after a flush of conntrack.
func wantNoBareReset(t *testing.T, p *pod, outside *lab.Host) {
	t.Helper()
	outside.Sh("nft 'table ip seen { chain in { type filter hook prerouting priority 0; ip saddr %s tcp flags rst counter; }; }'", p.IPs[0])
	reset := []byte{0x13, 0x88, 0, 9, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x04, 0, 0, 0, 0, 0, 0}
	sender := listen(t, p.Host, "ip4:tcp", "")
	for arrived, to := range []string{"192.168.7.1", "10.244.2.2"} {
		_, err := sender.WriteTo(reset, &net.IPAddr{IP: net.ParseIP(to)})
		must(t, err)
		// This exchange follows it on the same links. Toward a pod, nothing is masqueraded or dropped.
		p.WaitDial("tcp", outside.Echo(lab.IPv4))
		wantText(t, outside.Sh("nft list table ip seen"), fmt.Sprint("packets ", arrived, " "))
	}
}
