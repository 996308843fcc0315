package cnistate

import (
	"encoding/json"
	"errors"
	"path/filepath"
	"strings"

	"twill/internal/atomicfile"
	"twill/internal/smallfile"
)

// DelegateDir holds, by default, the configuration that each pod's delegate was given.
const DelegateDir = "/var/lib/cni/flannel"

// IfNameKey says which interface a saved configuration is for. Flannel's
// own plugin writes no such key, and delegates pass over it.
const IfNameKey = "twill/ifName"

// A Delegate is the configuration that the flannel plugin, twill's or Flannel's,
// saved of the plugin that it called. It lets DEL undo what ADD did, whatever has
// changed since.
//
// A container's first is in a file named for the container, where Flannel's
// plugin looks for it. Further interfaces add "@" and the attachment's digest.
type Delegate struct {
	// ID has no IfName if Flannel's plugin wrote the file.
	ID
	Path, Type string
	// Config is nil if the file is absent or damaged. ID then has only the Container.
	Config map[string]json.RawMessage
}

// IsBridge reports whether the delegate is the bridge plugin.
func (d Delegate) IsBridge() bool { return IsBridgePlugin(d.Type) }

// Foreign reports whether Flannel's plugin wrote the file.
func (d Delegate) Foreign() bool { return d.Config != nil && d.IfName == "" }

func readDelegate(path string) (d Delegate, err error) {
	d.Path = path
	d.Container, _, _ = strings.Cut(filepath.Base(path), "@")
	d.Config, _, err = smallfile.ReadJSON[map[string]json.RawMessage](path)
	for key, value := range d.Config {
		for name, field := range map[string]*string{"name": &d.Network, "type": &d.Type, IfNameKey: &d.IfName} {
			if strings.EqualFold(key, name) {
				_ = json.Unmarshal(value, field) // What is no string names nothing.
			}
		}
	}
	if d.Network == "" || d.Type == "" {
		d = Delegate{ID: ID{Container: d.Container}, Path: path}
	}
	return d, err
}

// FindDelegate returns an attachment's saved configuration, or the place for it.
func FindDelegate(dir string, id ID) (Delegate, error) {
	first := filepath.Join(dir, id.Container)
	further := first + "@" + id.Digest()
	if smallfile.Exists(further) {
		return readDelegate(further)
	}
	d, err := readDelegate(first)
	if d.Config != nil && (d.Network != id.Network || d.IfName != id.IfName && !d.Foreign()) {
		return Delegate{Path: further}, nil
	}
	return d, err
}

// PlaceDelegate is FindDelegate for ADD, which must not overwrite what Flannel's
// plugin saved for another of the container's interfaces.
func PlaceDelegate(dir string, id ID) (Delegate, error) {
	d, err := FindDelegate(dir, id)
	if d.Foreign() {
		return Delegate{Path: d.Path + "@" + id.Digest()}, err
	}
	return d, err
}

// Save writes a configuration to the delegate's file.
func (d Delegate) Save(config map[string]json.RawMessage) error {
	return atomicfile.WriteJSONUnsynced(d.Path, config)
}

// Remove deletes the delegate's file, if it is there.
func (d Delegate) Remove() error { return atomicfile.Remove(d.Path) }

// Delegates reads every file in dir.
func Delegates(dir string) ([]Delegate, error) {
	paths, err := smallfile.List(dir)
	if err != nil {
		return nil, err
	}
	all := make([]Delegate, len(paths))
	for i, path := range paths {
		if all[i], err = readDelegate(path); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// RemoveDelegates deletes the files of some attachments.
func RemoveDelegates(dir string, ids []ID) error {
	var errs []error
	for _, id := range ids {
		// The IDs come from address files, which anyone may have written.
		if filepath.Base(id.Container) != id.Container || strings.HasPrefix(id.Container, ".") {
			continue
		}
		d, err := FindDelegate(dir, id)
		if err == nil {
			err = d.Remove()
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// HandBackDelegates rewrites the files that name twill's own bridge plugin, so
// that Flannel's can delete their pods once twill is gone.
func HandBackDelegates(dir string) error {
	all, err := Delegates(dir)
	errs := []error{err}
	for _, d := range all {
		if d.Type == PluginOwnBridge {
			d.Config["type"] = json.RawMessage(`"` + PluginBridge + `"`)
			errs = append(errs, d.Save(d.Config))
		}
	}
	return errors.Join(errs...)
}
