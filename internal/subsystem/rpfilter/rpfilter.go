// Package rpfilter makes strict reverse-path filtering loose during a change of
// backend, on the links that the change uses, and puts it back afterwards. The
// two directions of a pair move one after the other, and a strict filter would
// drop what arrives by the old link once the route takes the new.
package rpfilter

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"twill/internal/atomicfile"
	"twill/internal/linux/sysctl"
	"twill/internal/model"
	"twill/internal/smallfile"
	"twill/internal/subsystem"
)

// The kernel takes the higher of a link's value and that of "all".
const strict, loose = "1", "2"

// file is in the state folder. It exists only while a link is changed.
const file = "rp_filter.json"

type rpFilter struct {
	subsystem.Base
	sysctls sysctl.Dir
	path    string
	// original holds the value that each changed link had.
	original map[string]string
	poll     subsystem.Poll
}

// New returns the subsystem.
func New() subsystem.Subsystem { return &rpFilter{} }

func (*rpFilter) Name() string { return "rp_filter" }

func setting(link string) string { return "net/ipv4/conf/" + link + "/rp_filter" }

func (r *rpFilter) load(paths subsystem.Paths) {
	r.sysctls, r.path, r.original = sysctl.Dir(paths.SysctlDir), filepath.Join(paths.StateDir, file), map[string]string{}
	if r.sysctls == "" {
		r.sysctls = sysctl.Proc
	}
	// With no readable record, a link stays loose until the node reboots.
	saved, _, _ := smallfile.ReadJSON[map[string]string](r.path)
	maps.Copy(r.original, saved)
}

func (r *rpFilter) Start(env subsystem.Env) (bool, error) {
	r.load(env.Paths)
	return true, nil
}

func (r *rpFilter) Sync(pass *model.Pass) error {
	if len(pass.Plan.AsymmetricLinks) == 0 && len(r.original) == 0 {
		return nil
	}
	return r.poll.Do(pass, func(pass *model.Pass) error {
		for _, link := range pass.Plan.AsymmetricLinks {
			if err := r.loosen(link); err != nil {
				return fmt.Errorf("%w; the change of backend needs rp_filter to be 0 or 2 on %s", err, link)
			}
		}
		return r.restoreAllBut(pass.Plan.AsymmetricLinks)
	})
}

func (r *rpFilter) loosen(link string) error {
	all, allErr := r.sysctls.Read(setting("all"))
	own, err := r.sysctls.Read(setting(link))
	if errors.Is(err, fs.ErrNotExist) { // A missing device is reported as that.
		return nil
	}
	if err := errors.Join(allErr, err); err != nil || max(all, own) != strict {
		return err
	}
	r.original[link] = own
	if err := r.save(); err != nil {
		return err
	}
	return r.sysctls.Write(setting(link), loose)
}

func (r *rpFilter) restoreAllBut(keep []string) error {
	for link := range r.original {
		if slices.Contains(keep, link) {
			continue
		}
		if err := r.restore(link); err != nil {
			return err
		}
		delete(r.original, link)
		if err := r.save(); err != nil {
			return err
		}
	}
	return nil
}

// restore leaves a link that is gone, or that someone has set since.
func (r *rpFilter) restore(link string) error {
	if value, _ := r.sysctls.Read(setting(link)); value != loose {
		return nil
	}
	return r.sysctls.Write(setting(link), r.original[link])
}

func (r *rpFilter) save() error {
	if len(r.original) == 0 {
		return os.RemoveAll(r.path)
	}
	text, _ := json.Marshal(r.original) // Strings always marshal.
	return atomicfile.Write(r.path, text, 0o600)
}

func (r *rpFilter) Remove(_ context.Context, removal *subsystem.Removal) error {
	r.load(removal.Paths)
	for _, link := range slices.Sorted(maps.Keys(r.original)) {
		removal.Do("loose reverse-path filtering on "+link, func() error { return r.restore(link) })
	}
	removal.Files(r.path)
	return nil
}
