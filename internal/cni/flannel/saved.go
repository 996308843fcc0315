package flannel

import (
	"errors"
	"path/filepath"
	"strings"

	"twill/internal/cni"
	"twill/internal/cni/bridge"
	"twill/internal/cnistate"
	"twill/internal/cnistate/statefile"
)

// DefaultDataDir holds the configuration that each pod's delegate was given.
const DefaultDataDir = "/var/lib/cni/flannel"

// ifNameKey, in a saved configuration, says which interface it is for. Flannel's
// own plugin writes no such key, and delegates pass over it.
const ifNameKey = "twill/ifName"

// A saved configuration lets DEL undo what ADD did, whatever has changed since.
//
// A container's first is in a file named for the container, where Flannel's
// plugin looks for it. Further interfaces add "@" and the attachment's digest.
type saved struct {
	path string
	// delegate is nil if the file is absent or damaged.
	delegate cni.Object
}

func readSaved(path string) (saved, error) {
	delegate, _, err := statefile.ReadJSON[cni.Object](path)
	return saved{path, delegate}, err
}

// findSaved returns an attachment's saved configuration, or the place for it.
func findSaved(dataDir string, id cnistate.ID) (saved, error) {
	first := filepath.Join(dataDir, id.Container)
	further := first + "@" + id.Digest()
	if statefile.Exists(further) {
		return readSaved(further)
	}
	s, err := readSaved(first)
	if owner := s.owner(); s.delegate != nil && (owner.Network != id.Network || owner.IfName != id.IfName && !s.foreign()) {
		return saved{path: further}, nil
	}
	return s, err
}

// placeFor is findSaved for ADD, which must not overwrite what Flannel's plugin
// saved for another of the container's interfaces.
func placeFor(dataDir string, id cnistate.ID) (saved, error) {
	s, err := findSaved(dataDir, id)
	if s.foreign() {
		return saved{path: s.path + "@" + id.Digest()}, err
	}
	return s, err
}

func (s saved) owner() cnistate.ID {
	container, _, _ := strings.Cut(filepath.Base(s.path), "@")
	return cnistate.ID{Network: s.delegate.Text("name"), Container: container, IfName: s.delegate.Text(ifNameKey)}
}

// foreign reports whether Flannel's plugin wrote the file.
func (s saved) foreign() bool { return s.delegate != nil && s.delegate.Key(ifNameKey) == "" }

func listSaved(dataDir string) ([]saved, error) {
	paths, err := statefile.List(dataDir)
	if err != nil {
		return nil, err
	}
	all := make([]saved, len(paths))
	for i, path := range paths {
		if all[i], err = readSaved(path); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func forgetSaved(dataDir string, ids []cnistate.ID) error {
	var errs []error
	for _, id := range ids {
		// The IDs come from address files, which anyone may have written.
		if filepath.Base(id.Container) != id.Container || strings.HasPrefix(id.Container, ".") {
			continue
		}
		s, err := findSaved(dataDir, id)
		if err == nil {
			err = statefile.Remove(s.path)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// HandBack rewrites the configurations in dataDir that name twill's own bridge
// plugin, so that Flannel's can delete their pods once twill is gone.
func HandBack(dataDir string) error {
	all, err := listSaved(dataDir)
	errs := []error{err}
	for _, s := range all {
		if s.delegate.Text("type") == bridge.OwnName {
			cni.Set(s.delegate, "type", bridge.Name)
			errs = append(errs, statefile.Write(s.path, s.delegate.Bytes()))
		}
	}
	return errors.Join(errs...)
}
