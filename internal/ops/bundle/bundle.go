// Package bundle writes the archive of `twill doctor --bundle`. It builds on any system.
package bundle

import (
	"archive/tar"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/spf13/pflag"
)

// Files holds an archive's contents by name. Only what is known to hold no
// secret goes in: never a configuration, a command line, or the state folder.
type Files map[string]string

// Bind adds --bundle.
func Bind(flags *pflag.FlagSet, path *string) {
	flags.StringVar(path, "bundle", "", "write an archive for a bug report to this `file`; --bundle=- writes it to standard output")
	flags.Lookup("bundle").NoOptDefVal = "twill-bundle.tar.gz"
}

// Add adds a file, which ends with the error that cut it short, if any.
func (f Files) Add(name string, content []byte, err error) {
	if f[name] = string(content); err != nil {
		f[name] += fmt.Sprintf("\n(not collected: %v)\n", err)
	}
}

// AddJSON adds a value as JSON.
func AddJSON[T any](f Files, name string, value T) {
	content, err := json.MarshalIndent(value, "", "  ")
	f.Add(name, content, err)
}

// Save writes the archive to a file, and says so on out, or if path is "-" writes it to out.
func (f Files) Save(path string, out io.Writer) error {
	if path == "-" {
		return f.write(out)
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return fmt.Errorf("%w; name another file, as in --bundle=/tmp/twill.tar.gz", err)
	}
	if err := errors.Join(f.write(file), file.Close()); err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "Wrote %s. It has names, addresses and firewall rules, and no key or password.\n", path)
	return err
}

func (f Files) write(w io.Writer) error {
	compressor := gzip.NewWriter(w)
	archive := tar.NewWriter(compressor)
	for _, name := range slices.Sorted(maps.Keys(f)) {
		if err := archive.WriteHeader(&tar.Header{Name: "twill-bundle/" + name, Mode: 0o644, Size: int64(len(f[name])), ModTime: time.Now()}); err != nil {
			return err
		}
		if _, err := io.WriteString(archive, f[name]); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), compressor.Close())
}
