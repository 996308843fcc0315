package fastpath

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab/sandbox"
)

func tcp(src, dst string) tuple {
	return tuple{unix.IPPROTO_TCP, netip.MustParseAddrPort(src), netip.MustParseAddrPort(dst)}
}

func TestOnlyConntracksOwnTranslationCounts(t *testing.T) {
	toService, toPod := tcp("10.244.1.2:40000", "10.96.0.10:80"), tcp("10.244.1.2:40000", "10.244.2.2:8080")
	translated := connection{original: toService, reply: toPod.reversed(), status: statusNAT}
	// IPVS rewrites the reply's tuple, and leaves conntrack's NAT out of it.
	byIPVS := connection{original: toService, reply: toPod.reversed()}
	for name, c := range map[string]struct {
		connection
		from, to tuple
		want     bool
	}{
		"request":          {translated, toService, toPod, true},
		"reply":            {translated, toPod.reversed(), toService.reversed(), true},
		"untranslated":     {translated, toService, toService, false},
		"another endpoint": {translated, toService, tcp("10.244.1.2:40000", "10.244.2.3:8080"), false},
		"IPVS":             {byIPVS, toService, toPod, false},
	} {
		if got := c.translates(c.from, c.to); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestRelaxChangesOnlyTheFlagsAndTheTimeout(t *testing.T) {
	for _, original := range []tuple{tcp("10.0.0.1:1000", "10.0.0.2:80"), tcp("[fd00::1]:1000", "[fd00::2]:80")} {
		ns := sandbox.NewNet(t)
		ns.Sh("%s -I -p tcp -s %s -d %s --sport 1000 --dport 80 --state ESTABLISHED -u SEEN_REPLY,ASSURED -t 100",
			sandbox.Tool(t, "conntrack"), original.src.Addr(), original.dst.Addr())
		ns.Must(func() error {
			table, err := openConntrack()
			if err != nil {
				return err
			}
			defer table.socket.Close()
			if _, err := table.get(tuple{unix.IPPROTO_UDP, original.src, original.dst}); !errors.Is(err, unix.ENOENT) {
				t.Errorf("got %v for a connection that does not exist", err)
			}
			if err := table.relax(original.reversed(), time.Hour); err != nil {
				return err
			}
			c, err := table.get(original)
			if c.original != original || c.reply != original.reversed() || !c.established() || c.timeout < time.Hour/2 ||
				c.tcpFlags[0]&c.tcpFlags[1]&tcpLiberal == 0 {
				t.Errorf("got %+v", c)
			}
			return err
		})
	}
}
