package nfqueue

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/journal"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
	"twill/internal/linux/nft"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

func TestWithIptablesTarget(t *testing.T) {
	t.Parallel()
	sandbox.Isolate(t)
	tryQueue(t, nft.XtablesQueue(7))
}

func TestWithNftablesStatement(t *testing.T) {
	t.Parallel()
	if vm.Rerun(t, vm.Linux61) {
		return
	}
	ns := sandbox.Isolate(t)
	tryQueue(t, nft.Queue(7))
	ns.Sh(`rules=$(nft list ruleset) && nft flush ruleset && echo "$rules" | nft -f -`)
}

func tryQueue(t *testing.T, statement nft.Expr) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	conn, err := nft.Open()
	must(err)
	defer conn.Close()
	table := conn.Table(nft.ID{Family: nft.Inet, Name: "test"}, journal.New(slog.New(slog.DiscardHandler)))
	table.PutChain("out", nft.Chain{Hook: nft.Filter(nft.Output, 0), Rules: []nft.Rule{{statement}}})
	must(table.Commit())
	socket, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(err)
	defer socket.Close()
	send := func(text string) {
		for _, b := range []byte(text) {
			_, err := socket.WriteTo([]byte{b}, socket.LocalAddr())
			must(err)
		}
	}

	send("a")
	queue, err := Open(7)
	must(err)
	if _, err := Open(7); !errors.Is(err, unix.EPERM) && !errors.Is(err, unix.EBUSY) {
		t.Errorf("a second binding gave %v", err)
	}
	// These are still waiting when the queue is told to close.
	send("b-c")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	seen := ""
	must(queue.Run(ctx, func(packet Packet) bool {
		last := string(packet.Data[len(packet.Data)-1:])
		if seen += last; packet.Hook != unix.NF_INET_LOCAL_OUT {
			t.Errorf("hook %d", packet.Hook)
		}
		if last == "c" {
			send("d")
		}
		return last != "-"
	}))
	send("e")

	must(socket.SetReadDeadline(time.Now().Add(time.Minute)))
	arrived := make([]byte, 5)
	for i := range arrived {
		_, err := socket.Read(arrived[i : i+1])
		must(err)
	}
	if slices.Sort(arrived); seen != "b-c" || string(arrived) != "abcde" {
		t.Errorf("the queue saw %q, and %q arrived", seen, arrived)
	}
}
