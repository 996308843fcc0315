// Package uninstall takes off a node all that twill put there, and nothing else.
package uninstall

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"

	"twill/internal/control"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/linux/nft"
	"twill/internal/subsystem"
)

// Options says where twill's things are, and how to go about it.
type Options struct {
	subsystem.Paths
	Subsystems []subsystem.Subsystem
	// DryRun only lists. Force goes ahead although pods are attached.
	DryRun, Force bool
	// ToFlannel leaves the network itself, and the lease, to a Flannel that is
	// already running. Notes then gets a line for each thing that has to stay.
	ToFlannel bool
	Notes     io.Writer
	// Release gives up the node's lease, or with dryRun only looks for it.
	Release func(ctx context.Context, dryRun bool) ([]string, error)
}

// A step removes one kind of thing, or in a dry run only finds it, and names each.
type step func(context.Context) ([]string, error)

type uninstaller struct {
	Options
	nftables *nft.Conn
	removal  *subsystem.Removal
}

// Run uninstalls, and writes a line to out for each thing. A step that fails
// stops no other, and running it again finishes the job.
func Run(ctx context.Context, options Options, out io.Writer) error {
	u := &uninstaller{Options: options}
	verb := "would remove"
	if !u.DryRun {
		verb = "removed"
		if err := control.Lock(ctx); err != nil {
			return err
		}
	}
	var err error
	if u.nftables, err = nft.Open(); err != nil {
		return err
	}
	defer u.nftables.Close()
	u.removal = &subsystem.Removal{
		Paths: u.Paths, Nftables: u.nftables, DryRun: u.DryRun, ToFlannel: u.ToFlannel,
		Removed: func(what string) { fmt.Fprintln(out, verb, what) }, Kept: func(what string) { fmt.Fprintln(u.Notes, what) },
	}
	steps, refusal, err := u.plan(ctx)
	if err != nil {
		return err
	}
	if refusal != nil {
		if !u.DryRun {
			return refusal
		}
		fmt.Fprintln(out, "would refuse:", refusal)
	}
	var errs error
	for _, remove := range steps {
		errs = errors.Join(errs, u.report(ctx, out, verb, remove))
	}
	if errs == nil {
		errs = u.removePlugins()
	}
	if errs != nil {
		return errs // The saved lease stays: the next try needs it.
	}
	return u.report(ctx, out, verb, u.removeState)
}

// plan returns the steps, and any reason not to take them that Force has not overruled.
func (u *uninstaller) plan(ctx context.Context) (steps []step, refusal, err error) {
	if u.ToFlannel {
		if !u.Force {
			refusal = u.awaitFlannel(ctx)
		}
		return []step{u.removeSubsystems, u.finish, u.disownOverlay}, refusal, nil
	}
	if !u.Force {
		if refusal, err = attachedPods(); err != nil {
			return nil, nil, err
		}
	}
	// A store that is out of reach must show before anything is gone.
	if refusal == nil && !u.DryRun {
		if _, err := u.Release(ctx, true); err != nil {
			return nil, nil, err
		}
	}
	// The conflist goes first, so that no pod arrives meanwhile, and the
	// filters after the tunnel, so that it is never unguarded.
	return []step{u.removeConflists, u.release, u.removeSubsystems, u.removeOverlay, u.finish}, refusal, nil
}

func (u *uninstaller) report(ctx context.Context, out io.Writer, verb string, remove step) error {
	things, err := remove(ctx)
	for _, thing := range things {
		fmt.Fprintln(out, verb, thing)
	}
	return err
}

func (u *uninstaller) release(ctx context.Context) ([]string, error) { return u.Release(ctx, u.DryRun) }

func (u *uninstaller) removeSubsystems(ctx context.Context) (_ []string, errs error) {
	for _, s := range slices.Backward(u.Subsystems) {
		errs = errors.Join(errs, s.Remove(ctx, u.removal))
	}
	return nil, errs
}

func (u *uninstaller) finish(context.Context) ([]string, error) { return nil, u.removal.Finish() }

// removeOverlay is a pass of the agent's own, toward an empty plan.
func (u *uninstaller) removeOverlay(context.Context) ([]string, error) {
	k, err := kernel.Open(journal.New(slog.New(slog.DiscardHandler)))
	if err != nil {
		return nil, err
	}
	defer k.Close()
	k.WantDevices(nil)
	if err := k.Refresh(); err != nil || u.DryRun {
		return k.Surplus(), err
	}
	found := k.Surplus()
	deviceErr := k.SyncDevices(true)
	_, routeErr := k.SyncEntries(true)
	if left := k.Surplus(); len(left) > 0 {
		return nil, errors.Join(fmt.Errorf("the kernel kept %s", left[0]), deviceErr, routeErr)
	}
	return found, nil
}
