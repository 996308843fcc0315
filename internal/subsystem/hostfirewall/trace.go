package hostfirewall

import (
	"context"
	"net/netip"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/linux/verdict"
	"twill/internal/linux/xtables"
	"twill/internal/lookup"
	"twill/internal/status"
	"twill/internal/subsystem"
)

var protocolNumbers = map[string]uint8{"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP, "icmp": unix.IPPROTO_ICMP}

// Trace implements subsystem.Tracer. It follows the reply too.
func (hostFirewall) Trace(_ context.Context, _ *subsystem.Examination, packet subsystem.Packet) status.Check {
	conn, err := nft.Open()
	if err != nil {
		return status.Undecided(checkName, "%v", err)
	}
	defer conn.Close()
	request := verdict.Packet{
		Point: pointOf(packet.In, packet.Out), Protocol: protocolNumbers[packet.Port.Protocol], In: packet.In, Out: packet.Out,
		Source: netip.AddrPortFrom(packet.Source, sampleSourcePort), Dest: netip.AddrPortFrom(packet.Dest, packet.Port.Number), Translated: packet.Translated,
	}
	if packet.Port == lookup.ICMP {
		if request.Source = netip.AddrPortFrom(packet.Source, 0); packet.Dest.Is6() {
			request.Protocol = unix.IPPROTO_ICMPV6
		}
	}
	reply := request
	reply.Point, reply.In, reply.Out = pointOf(packet.Out, packet.In), packet.Out, packet.In
	reply.Source, reply.Dest, reply.Reply = request.Dest, request.Source, true

	sim := simulator{conn: conn, readers: map[xtables.Flavor]xtables.Reader{}}
	var obstacles []Obstacle
	for _, s := range []struct {
		traffic string
		packet  verdict.Packet
	}{{"the connection", request}, {"its replies", reply}} {
		refusals, err := sim.refusals(s.packet)
		if err != nil {
			return status.Undecided(checkName, "part of the firewall could not be read: %v", err)
		}
		for _, refusal := range refusals {
			obstacles = append(obstacles, Obstacle{s.traffic, refusal, "accept " + s.traffic + " there"})
		}
	}
	return summarize("no other program's rule refuses it", obstacles)
}

func pointOf(in, out string) nft.Point {
	switch {
	case in == "":
		return nft.Output
	case out == "":
		return nft.Input
	}
	return nft.Forward
}
