package cnistate

import (
	"math"
	"net/netip"
	"os"
	"testing"
	"testing/fstest"
)

func TestUsage(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, fstest.MapFS{"net/10.0.0.2": {}, "other/10.0.0.3": {}, "net/10.0.1.2": {}, "net/fd00::2": {}, "net/lock": {}}); err != nil {
		t.Fatal(err)
	}
	for subnet, want := range map[string][2]int{
		"10.0.0.0/24": {2, 253}, "10.0.2.0/31": {0, 0}, "fd00::/120": {1, 254}, "fd00::/64": {1, math.MaxInt32},
	} {
		if used, size := usageIn(dir, netip.MustParsePrefix(subnet)); [2]int{used, size} != want {
			t.Errorf("%s: %d of %d are used, want %d", subnet, used, size, want)
		}
	}
}
