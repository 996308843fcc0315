//go:build kernels

package fastpath_test

import (
	"cmp"
	"os"
	"testing"

	"twill/internal/lab/vm"
)

// onEtcd matches the tests that need no API server, which emulation can't afford.
const onEtcd = "^Test(Established|FlowsWithin|BothPaths|Congestion|Batched|OnlyWhat|OnlyAFlows|APodThat|APodsAddress|AFirewall|" +
	"TheUnderlays|ThePaths|ABusy|AnIdle|ConnectionsAre|CloseAnd|Upgrade|Programs|Bandwidth|OtherPrograms|AFullTable)"

func TestOnDebiansKernels(t *testing.T) {
	for _, kernel := range vm.Kernels {
		t.Run(string(kernel), func(t *testing.T) {
			t.Parallel()
			vm.RunTests(t, kernel, cmp.Or(os.Getenv("GUEST_RUN"), onEtcd))
		})
	}
}
