package fastpath

import (
	"testing"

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
			p, err := loadPrograms()
			if err != nil {
				t.Fatalf("%+v", err)
			}
			p.Close()
		})
	}
}
