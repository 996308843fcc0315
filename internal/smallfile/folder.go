package smallfile

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// ReadJSON reads a value. A file that is absent or damaged is not found.
func ReadJSON[T any](path string) (value T, found bool, err error) {
	data, err := Read(path)
	if err != nil {
		return value, false, IgnoreAbsent(err)
	}
	if json.Unmarshal(data, &value) == nil {
		return value, true, nil
	}
	return *new(T), false, nil
}

// ReadAllJSON reads the files of dir that are not damaged.
func ReadAllJSON[T any](dir string) ([]T, error) {
	paths, err := List(dir)
	if err != nil {
		return nil, err
	}
	var values []T
	for _, path := range paths {
		value, found, err := ReadJSON[T](path)
		if err != nil {
			return nil, err
		}
		if found {
			values = append(values, value)
		}
	}
	return values, nil
}

// List returns the paths of the files in dir, but for hidden ones. An absent folder has none.
func List(dir string) ([]string, error) {
	entries, err := os.ReadDir(dir)
	var paths []string
	for _, entry := range entries {
		if !entry.IsDir() && !strings.HasPrefix(entry.Name(), ".") {
			paths = append(paths, filepath.Join(dir, entry.Name()))
		}
	}
	return paths, IgnoreAbsent(err)
}

// Exists reports whether there is anything at path.
func Exists(path string) bool { return unix.Access(path, unix.F_OK) == nil }

// IgnoreAbsent turns the error that a file is not there into nil. A name too
// long for the file system was never there.
func IgnoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENAMETOOLONG) {
		return nil
	}
	return err
}
