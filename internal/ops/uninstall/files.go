package uninstall

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"twill/internal/control"
	"twill/internal/leasecache"
)

// stateFiles are the names of what the agent keeps in the state
// folder. An operator may have pointed --state-dir at one with other things in it.
var stateFiles = []string{leasecache.File}

func (u *uninstaller) removeState(context.Context) ([]string, error) {
	paths := []string{control.SocketPath}
	for _, name := range stateFiles {
		paths = append(paths, filepath.Join(u.StateDir, name))
	}
	found, err := u.removePaths(paths...)
	u.removeIfEmpty(u.StateDir, control.Dir, filepath.Dir(control.Dir))
	return found, err
}

// removePaths removes files and folders, and names those that were there.
func (u *uninstaller) removePaths(paths ...string) (found []string, errs error) {
	for _, path := range paths {
		if _, err := os.Lstat(path); err != nil {
			continue
		}
		if !u.DryRun {
			if err := os.RemoveAll(path); err != nil {
				errs = errors.Join(errs, err)
				continue
			}
		}
		found = append(found, path)
	}
	return found, errs
}

// removeIfEmpty leaves a folder that holds something of another's, or is a mount point.
func (u *uninstaller) removeIfEmpty(dirs ...string) {
	for _, dir := range dirs {
		if !u.DryRun {
			_ = os.Remove(dir)
		}
	}
}
