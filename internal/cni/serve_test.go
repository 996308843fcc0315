package cni

import (
	"testing"

	"github.com/containernetworking/cni/pkg/utils"
	"pgregory.net/rapid"
)

func TestNamesAreJudgedAsByTheLibrary(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		text := rapid.StringOfN(rapid.RuneFrom([]rune("aZ09azAZ_.-/: \n\u00a0é@")), 0, rapid.SampledFrom([]int{2, 17}).Draw(t, "length"), -1).Draw(t, "text")
		if got, want := IsName(text), utils.ValidateContainerID(text) == nil; got != want {
			t.Errorf("IsName(%q) is %t", text, got)
		}
		if got, want := IsInterfaceName(text), utils.ValidateInterfaceName(text) == nil; got != want {
			t.Errorf("IsInterfaceName(%q) is %t", text, got)
		}
	})
}
