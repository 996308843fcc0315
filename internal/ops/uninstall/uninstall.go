// Package uninstall takes off a node all that twill put there, and nothing else.
package uninstall

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"twill/internal/backendset"
	"twill/internal/control"
	"twill/internal/instance"
	"twill/internal/leasecache"
	"twill/internal/linux/nft"
	"twill/internal/ops/install"
	"twill/internal/subsystem"
)

// Options says where twill's things are, and how to go about it.
type Options struct {
	subsystem.Paths
	Subsystems []subsystem.Subsystem
	// KeepPlugin says that another agent on the host may still use it.
	KeepPlugin bool
	// DryRun only lists. Force goes ahead although pods are attached.
	DryRun, Force bool
	// ToFlannel leaves the network itself, and the lease, to a Flannel that is
	// already running. Notes then gets a line for each thing that has to stay.
	ToFlannel bool
	Notes     io.Writer
	// Release gives up the node's lease, or with dryRun only looks for it.
	Release func(ctx context.Context, dryRun bool) ([]string, error)
}

// Run uninstalls, and writes a line to out for each thing. A step that fails
// stops no other, and running it again finishes the job.
func Run(ctx context.Context, o Options, out io.Writer) error {
	verb := "would remove"
	if !o.DryRun {
		verb = "removed"
		if err := instance.Lock(ctx); err != nil {
			return err
		}
	}
	nftables, err := nft.Open()
	if err != nil {
		return err
	}
	defer nftables.Close()
	removal := &subsystem.Removal{
		Paths: o.Paths, Nftables: nftables, DryRun: o.DryRun, ToFlannel: o.ToFlannel, KeepPlugin: o.KeepPlugin,
		Removed: func(what string) { fmt.Fprintln(out, verb, what) }, Kept: func(what string) { fmt.Fprintln(o.Notes, what) },
	}
	if err := o.refusal(ctx, removal); err != nil {
		if !o.DryRun {
			return err
		}
		fmt.Fprintln(out, "would refuse:", err)
	}
	if o.ToFlannel {
		err = errors.Join(o.removeSubsystems(ctx, removal), disownOverlay(removal))
	} else {
		// The conflist goes first, so that no pod arrives meanwhile.
		if !o.KeepPlugin {
			err = install.RemoveConflists(removal)
		}
		err = errors.Join(err, o.release(ctx, removal), o.removeSubsystems(ctx, removal), removeOverlay(removal))
	}
	// The filters go here, after the tunnel, so that it is never unguarded.
	if err := errors.Join(err, removal.Finish()); err != nil {
		return err // The next try needs the plugin and the saved lease.
	}
	if !o.ToFlannel && !o.KeepPlugin {
		install.RemovePlugins(removal)
	}
	if err := removal.Finish(); err != nil {
		return err
	}
	removal.Files(control.SocketPath(), filepath.Join(removal.StateDir, leasecache.File), filepath.Join(removal.StateDir, backendset.File))
	if err := removal.Finish(); err != nil || o.DryRun {
		return err
	}
	return instance.Forget(removal.StateDir)
}

// refusal returns any reason not to begin.
func (o Options) refusal(ctx context.Context, removal *subsystem.Removal) error {
	for _, s := range o.Subsystems {
		if refuser, ok := s.(subsystem.Refuser); ok && !o.Force {
			if err := refuser.Refuse(ctx, removal); err != nil {
				return err
			}
		}
	}
	if o.ToFlannel || o.DryRun {
		return nil
	}
	// A store that is out of reach must show before anything is gone.
	_, err := o.Release(ctx, true)
	return err
}

func (o Options) release(ctx context.Context, removal *subsystem.Removal) error {
	released, err := o.Release(ctx, o.DryRun)
	for _, thing := range released {
		removal.Removed(thing)
	}
	return err
}

func (o Options) removeSubsystems(ctx context.Context, removal *subsystem.Removal) (errs error) {
	for _, s := range slices.Backward(o.Subsystems) {
		errs = errors.Join(errs, s.Remove(ctx, removal))
	}
	return errs
}
