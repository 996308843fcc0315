//go:build ipvs

package overlay

import (
	"testing"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
	"twill/internal/lab/vm"
)

func TestServicesInIPVSMode(t *testing.T) {
	sandbox.Tool(t, "ipset")
	if !lab.Rerun(t, vm.Linux61) {
		tryServices(t, "ipvs")
	}
}
