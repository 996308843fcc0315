package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
	"twill/internal/lookup"
	"twill/internal/status"
)

const (
	dialTimeout = 3 * time.Second
	// The kernel sends one "port unreachable" a second, so a second datagram waits longer than that.
	datagramWait = 1100 * time.Millisecond
)

// checkPort sees whether anything listens, as a kubelet's probe would: it
// connects from the node, whose own pods' policies always let it in.
func (t trace) checkPort(ctx context.Context, target lookup.Target) status.Check {
	const check = "port"
	switch target.Port.Protocol {
	case lookup.ICMP.Protocol:
		return status.Check{}
	case "sctp":
		return status.Undecided(check, "doctor cannot tell whether anything listens for SCTP")
	}
	err := knock(ctx, target.Port.Protocol, netip.AddrPortFrom(target.Addr, target.Port.Number))
	here := t.isHere(target.Addr)
	switch {
	case err == nil:
		return status.Checked(check, fmt.Sprintf("%s answers the node", target))
	case errors.Is(err, unix.ECONNREFUSED):
		text := fmt.Sprintf("nothing listens on %s", target)
		if !here {
			text += ", or a firewall there rejects the node"
		}
		if t.plan.Service != "" {
			return status.Failed(check, "%s; check the Service's targetPort, and that the program listens on all addresses", text)
		}
		return status.Failed(check, "%s; check the port, and that the program listens on all addresses", text)
	case here && errors.Is(err, os.ErrDeadlineExceeded) && target.Port.Protocol == "udp":
		return status.Checked(check, fmt.Sprintf("%s takes datagrams", target))
	}
	return status.Undecided(check, "%s does not answer the node (%v), so it may or may not listen", target, errors.Unwrap(err))
}

// knock opens a TCP connection and closes it, or sends an empty datagram.
func knock(ctx context.Context, protocol string, to netip.AddrPort) error {
	conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, protocol, to.String())
	if err != nil {
		return err
	}
	defer conn.Close()
	for try := 0; protocol == "udp" && try < 2; try++ {
		_ = conn.SetDeadline(time.Now().Add(datagramWait))
		if _, err = conn.Write(nil); err == nil {
			_, err = conn.Read(make([]byte, 1))
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return err
}

// checkTranslation asks the kernel what kube-proxy, in whichever mode, or a
// host port's rules do to a packet.
func checkTranslation(plan lookup.Plan) status.Check {
	check, remedy := "kube-proxy", "check that kube-proxy runs here"
	if plan.Service == "" {
		check, remedy = "host port", "check that the conflist has portmap, and restart the pod"
	}
	service := netip.AddrPortFrom(plan.Via.Addr, plan.Via.Port.Number)
	reached, err := translate(plan.Via.Port.Protocol, service)
	switch {
	case err != nil:
		return status.Undecided(check, "cannot tell where this node sends %s: %v", plan.Via, err)
	case reached == service:
		return status.Failed(check, "no rule on this node translates %s; %s", plan.Via, remedy)
	case plan.Unknown == "" && !plan.LocalOnly && !slices.ContainsFunc(plan.Targets, func(t lookup.Target) bool { return netip.AddrPortFrom(t.Addr, t.Port.Number) == reached }):
		return status.Failed(check, "this node sends %s to %s, which is not an endpoint; if that lasts, %s", plan.Via, reached, remedy)
	}
	return status.Checked(check, fmt.Sprintf("this node translates %s", plan.Via))
}

// translate sends one packet, and reads its destination from conntrack. It
// needs no answer, so policy and the listener don't matter.
func translate(protocol string, to netip.AddrPort) (netip.AddrPort, error) {
	table, err := conntrack.Open()
	if err != nil {
		return to, err
	}
	defer table.Close()
	tuple, kind := conntrack.Tuple{Protocol: unix.IPPROTO_TCP, Dest: to}, unix.SOCK_STREAM
	if protocol == "udp" {
		tuple.Protocol, kind = unix.IPPROTO_UDP, unix.SOCK_DGRAM
	} else if protocol != "tcp" {
		return to, errors.New("doctor sends only TCP and UDP")
	}
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())})
	if to.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	// Package net would not tell the source port before the handshake ends.
	socket, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return to, err
	}
	defer unix.Close(socket)
	if err = unix.Connect(socket, address); err == nil && protocol == "udp" {
		_, err = unix.Write(socket, nil)
	}
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return to, err
	}
	switch source, _ := unix.Getsockname(socket); source := source.(type) { // Without a source, no entry is found.
	case *unix.SockaddrInet4:
		tuple.Source = netip.AddrPortFrom(netip.AddrFrom4(source.Addr), uint16(source.Port))
	case *unix.SockaddrInet6:
		tuple.Source = netip.AddrPortFrom(netip.AddrFrom16(source.Addr), uint16(source.Port))
	}
	entry, err := table.Get(tuple)
	if errors.Is(err, conntrack.ErrNotFound) {
		return to, errors.New("a packet from the node was refused or dropped at once")
	}
	return entry.Reply.Source, err
}
