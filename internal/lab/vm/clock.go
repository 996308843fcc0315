package vm

import (
	"fmt"

	"github.com/prometheus/procfs"
)

// clockArg tells a guest how fast its TSC counts, which is as fast as this
// machine's. On a busy machine the guest's own measurement can be far too low,
// and its clock then runs many times too fast.
func clockArg() (string, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	cpus, err := proc.CPUInfo()
	if err != nil {
		return "", fmt.Errorf("read this machine's clock rate: %w", err)
	}
	const kHzPerBogoMips = 500 // On x86 the kernel derives BogoMIPS from the TSC.
	return fmt.Sprintf("tsc_early_khz=%.0f", cpus[0].BogoMips*kHzPerBogoMips), nil
}
