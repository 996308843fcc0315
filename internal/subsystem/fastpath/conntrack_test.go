package fastpath

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/linux/conntrack"
)

func tcp(src, dst string) conntrack.Tuple {
	return conntrack.Tuple{Protocol: unix.IPPROTO_TCP, Source: netip.MustParseAddrPort(src), Dest: netip.MustParseAddrPort(dst)}
}

func TestOnlyConntracksOwnTranslationCounts(t *testing.T) {
	toService, toPod := tcp("10.244.1.2:40000", "10.96.0.10:80"), tcp("10.244.1.2:40000", "10.244.2.2:8080")
	translated := conntrack.Entry{Original: toService, Reply: toPod.Reversed(), Status: conntrack.DestNAT}
	// IPVS rewrites the reply's tuple, and leaves conntrack's NAT out of it.
	byIPVS := conntrack.Entry{Original: toService, Reply: toPod.Reversed()}
	for name, c := range map[string]struct {
		entry    conntrack.Entry
		from, to conntrack.Tuple
		want     bool
	}{
		"request":          {translated, toService, toPod, true},
		"reply":            {translated, toPod.Reversed(), toService.Reversed(), true},
		"untranslated":     {translated, toService, toService, false},
		"another endpoint": {translated, toService, tcp("10.244.1.2:40000", "10.244.2.3:8080"), false},
		"IPVS":             {byIPVS, toService, toPod, false},
	} {
		if got := translates(c.entry, c.from, c.to); got != c.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
