package extension

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"twill/internal/atomicfile"
)

const recordVersion = 1

// A record says that the add command was run for a peer, and with what.
type record struct {
	Version int
	Name    string
	Peer    subject
}

// records is a folder with a file for each record.
type records struct{ dir string }

func (r records) path(key netip.Prefix) string {
	return filepath.Join(r.dir, strings.ReplaceAll(key.String(), "/", "-")+".json")
}

func (r records) save(added record) error {
	added.Version = recordVersion
	text, err := json.Marshal(added)
	if err == nil {
		err = atomicfile.Write(r.path(added.Peer.key()), text, 0o600)
	}
	if err != nil {
		return fmt.Errorf("%w; make the folder writable, or peers that leave during a restart won't be removed", err)
	}
	return nil
}

func (r records) forget(key netip.Prefix) error {
	if err := os.Remove(r.path(key)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// load returns the records that it can read, and an error for the rest.
func (r records) load() ([]record, error) {
	names, _ := fs.Glob(os.DirFS(r.dir), "*.json") // The pattern is valid.
	var loaded []record
	var errs []error
	for _, name := range names {
		var found record
		path := filepath.Join(r.dir, name)
		text, err := os.ReadFile(path)
		if err != nil || json.Unmarshal(text, &found) != nil || found.Version != recordVersion || r.path(found.Peer.key()) != path {
			errs = append(errs, fmt.Errorf("%s is not a readable record of a peer; delete it", path))
			continue
		}
		loaded = append(loaded, found)
	}
	return loaded, errors.Join(errs...)
}
