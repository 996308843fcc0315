package kernel

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/journal"
	"twill/internal/lab/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// The event wakes the reader before the route is gone, and no other follows.
func TestAReadingSeesTheDeletionThatPromptedIt(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	k, err := Open(journal.New(slog.New(slog.DiscardHandler)))
	must(err)
	defer k.Close()
	subscribe := func() (receive func()) {
		socket, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
		must(err)
		t.Cleanup(func() { _ = unix.Close(socket) })
		must(unix.SetsockoptInt(socket, unix.SOL_SOCKET, unix.SO_RCVBUF, 0))
		must(unix.Bind(socket, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_IPV4_ROUTE}))
		return func() {
			_, err := unix.Read(socket, make([]byte, 1))
			must(err)
		}
	}
	// A sender yields its CPU after an event that leaves any socket half full, as in a burst.
	receive, receiveLate := subscribe(), subscribe()
	ip := exec.Command(sandbox.Tool(t, "ip"), "-batch", "-")
	commands, err := ip.StdinPipe()
	must(errors.Join(err, ip.Start()))
	defer func() { must(errors.Join(commands.Close(), ip.Wait())) }()

	route := Route{Dst: netip.MustParsePrefix("198.18.0.0/24"), Type: Blackhole}
	planned := Entries{Routes: []Route{route}}
	k.Want(planned)
	for range 50 {
		for _, verb := range []string{"add", "del"} {
			fmt.Fprintln(commands, "route", verb, route, "proto", RouteProtocol)
			receive()
			k.events.add(routeEvent{foundRoute{Route: route}, verb == "del", true})
			must(k.Refresh())
			if present := k.Check(planned) == nil; present != (verb == "add") {
				t.Fatalf("after the event for %q, the route is taken to be present: %t", verb, present)
			}
		}
		receiveLate()
		receiveLate()
	}
}
