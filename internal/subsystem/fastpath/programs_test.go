package fastpath

import (
	"errors"
	"testing"

	"github.com/cilium/ebpf"

	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// Each release of the verifier refuses something that the others accept.
func TestDebiansKernelsAcceptThePrograms(t *testing.T) {
	for _, kernel := range vm.Kernels {
		t.Run(string(kernel), func(t *testing.T) {
			t.Parallel()
			if vm.Rerun(t, kernel) {
				return
			}
			load(t)
		})
	}
}

// load loads the programs, and shows the end of the verifier's log if it refuses them.
func load(t *testing.T) *programs {
	t.Helper()
	p, err := loadPrograms([2]bool{true, true})
	if refusal, ok := errors.AsType[*ebpf.VerifierError](err); ok {
		t.Fatalf("%v\n%-30v", err, refusal)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Close() })
	return p
}
