package guard

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"

	"twill/internal/linux/kernel"
	"twill/internal/linux/tc"
	"twill/internal/smallfile"
	"twill/internal/subsystem"
)

// Remove takes the programs off every device. It must come before the tables go.
func Remove(ctx context.Context, removal *subsystem.Removal) error {
	return withGuarded(removal.BPFDir, func(attacher *tc.Attacher, guarded []tc.Device) error {
		if len(guarded) > 0 || smallfile.Exists(attacher.Pins()) {
			removal.Do("policy's tc programs", func() error {
				_, err := disarm(removal.BPFDir)
				return errors.Join(err, detach(ctx, removal.BPFDir))
			})
		}
		return nil
	})
}

// withGuarded calls use with the devices that have any agent's programs.
func withGuarded(bpfDir string, use func(*tc.Attacher, []tc.Device) error) error {
	attacher, err := tc.NewAttacher(tc.Policy, bpfDir)
	if err != nil {
		return err
	}
	defer attacher.Close()
	devices, err := attacher.Read(kernel.LinkChanges{All: true})
	if err != nil {
		return err
	}
	return use(attacher, slices.DeleteFunc(slices.Collect(maps.Values(devices)), func(d tc.Device) bool { return !attacher.Attached(d) }))
}

// disarm replaces the programs with one that passes everything. That takes effect
// at once, where the kernel takes milliseconds over each one that is detached.
func disarm(bpfDir string) (found bool, err error) {
	err = withGuarded(bpfDir, func(attacher *tc.Attacher, guarded []tc.Device) error {
		if found = len(guarded) > 0 || smallfile.Exists(attacher.Pins()); len(guarded) == 0 {
			return nil
		}
		p, err := loadPrograms([2]netip.Prefix{})
		if err != nil {
			// An agent that has lost the right to load programs can still detach them.
			return detach(context.Background(), bpfDir)
		}
		defer p.close()
		for _, device := range guarded {
			if failure := p.attach(attacher, device, 0); !kernel.IsGone(failure) {
				err = errors.Join(err, failure)
			}
		}
		return err
	})
	if err != nil {
		return found, fmt.Errorf("turn off policy's tc programs: %w", err)
	}
	return found, nil
}

func detach(ctx context.Context, bpfDir string) error {
	return withGuarded(bpfDir, func(attacher *tc.Attacher, guarded []tc.Device) (err error) {
		for _, device := range guarded {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if failure := attacher.Detach(device); !kernel.IsGone(failure) {
				err = errors.Join(err, failure)
			}
		}
		return errors.Join(err, os.RemoveAll(attacher.Pins()))
	})
}
