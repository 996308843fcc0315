package subsystem

import (
	"context"
	"errors"
	"fmt"
	"os"

	"twill/internal/linux/nft"
)

// A Removal takes things off the node, or in a dry run only names them. One that
// fails stops no other: Finish returns all the failures.
type Removal struct {
	Paths
	Nftables *nft.Conn
	DryRun   bool
	// ToFlannel says that a running Flannel takes over the network and its pods.
	ToFlannel bool
	// KeepPlugin says that another agent on the host may still use the plugin, and its pods.
	KeepPlugin bool
	// Removed is told of each thing, and Kept of each that has to stay. Either may be nil.
	Removed, Kept func(what string)

	last []func() error
	errs error
}

// Do removes one thing that was found.
func (r *Removal) Do(what string, remove func() error) {
	if !r.DryRun {
		if err := remove(); err != nil {
			r.errs = errors.Join(r.errs, fmt.Errorf("removing %s: %w", what, err))
			return
		}
	}
	if r.Removed != nil {
		r.Removed(what)
	}
}

// Keep says why something has to stay.
func (r *Removal) Keep(what string) {
	if r.Kept != nil {
		r.Kept(what)
	}
}

// Files removes those of the files and folders that exist.
func (r *Removal) Files(paths ...string) {
	for _, path := range paths {
		if _, err := os.Lstat(path); err == nil {
			r.Do(path, func() error { return os.RemoveAll(path) })
		}
	}
}

// Tables removes those of the nftables tables that exist.
func (r *Removal) Tables(ids ...nft.ID) {
	for _, id := range ids {
		exists, err := r.Nftables.Exists(id)
		if r.errs = errors.Join(r.errs, err); exists {
			r.Do(fmt.Sprint("nftables table ", id), func() error { return r.Nftables.Delete(id) })
		}
	}
}

// Last puts a step off until Finish. A filter uses it to outlast the devices and
// pods that it protects.
func (r *Removal) Last(step func() error) { r.last = append(r.last, step) }

// Finish takes the steps that were put off, and returns all that failed so far.
func (r *Removal) Finish() error {
	for _, step := range r.last {
		err := step()
		r.errs = errors.Join(r.errs, err)
	}
	r.last = nil
	return r.errs
}

// A Refuser is a Subsystem whose removal can cut pods off.
type Refuser interface {
	// Refuse says why `twill uninstall` should not begin, or returns nil. It may
	// block. --force skips it.
	Refuse(ctx context.Context, removal *Removal) error
}
