// Package statefile reads and writes the plugin's small files so that a
// process killed at any point leaves each one whole or absent.
//
// Nothing is synced to disk. A power loss ends every pod, so what these files
// described is gone too, and their readers accept one that was cut short.
package statefile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"twill/internal/smallfile"

	"golang.org/x/sys/unix"
)

// draft is the one temporary file of a folder. Writers take turns at it, so
// killed ones cannot litter.
const draft = ".draft"

// ErrLocked says that another process holds a lock.
var ErrLocked = errors.New("another process holds the lock")

// Lock waits for the lock file at path, making it and its folder if need be.
func Lock(path string) (unlock func(), err error) { return lockFile(path, unix.LOCK_EX) }

// TryLock is Lock, but returns ErrLocked instead of waiting.
func TryLock(path string) (unlock func(), err error) {
	return lockFile(path, unix.LOCK_EX|unix.LOCK_NB)
}

func lockFile(path string, how int) (func(), error) {
	return inFolder(filepath.Dir(path), func() (func(), error) { return lock(path, unix.O_CREAT, how) })
}

// inFolder takes a lock, and makes its folder only if that proves to be missing.
func inFolder(dir string, take func() (func(), error)) (func(), error) {
	unlock, err := take()
	if !errors.Is(err, fs.ErrNotExist) {
		return unlock, err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	return take()
}

func lock(path string, flags, how int) (func(), error) {
	fd, err := smallfile.Open(unix.AT_FDCWD, path, unix.O_RDONLY|flags)
	if err != nil {
		return nil, err
	}
	unlock := func() { _ = unix.Close(fd) }
	for {
		switch err := unix.Flock(fd, how); {
		case err == nil:
			return unlock, nil
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.EWOULDBLOCK):
			unlock()
			return nil, ErrLocked
		default:
			unlock()
			return nil, &fs.PathError{Op: "lock", Path: path, Err: err}
		}
	}
}

func lockFolder(dir string) (func(), error) { return lock(dir, unix.O_DIRECTORY, unix.LOCK_EX) }

// Write replaces the file at path, making its folder if need be.
func Write(path string, data []byte) error {
	dir := filepath.Dir(path)
	unlock, err := inFolder(dir, func() (func(), error) { return lockFolder(dir) })
	if err != nil {
		return err
	}
	defer unlock()
	temp := filepath.Join(dir, draft)
	if err = smallfile.WriteAt(unix.AT_FDCWD, temp, data); err == nil {
		err = unix.Rename(temp, path)
	}
	if err != nil {
		_ = unix.Unlink(temp)
		return &fs.PathError{Op: "save", Path: path, Err: cmp.Or(errors.Unwrap(err), err)}
	}
	return nil
}

// WriteJSON is Write for a value.
func WriteJSON[T any](path string, value T) error {
	data, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	return Write(path, data)
}

// ReadJSON reads a value. A file that is absent or damaged is not found.
func ReadJSON[T any](path string) (value T, found bool, err error) {
	data, err := smallfile.Read(path)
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

// Remove deletes the file at path if it is there, and sweeps its folder.
func Remove(path string) error {
	if err := IgnoreAbsent(unix.Unlink(path)); err != nil {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return Sweep(filepath.Dir(path))
}

// Sweep deletes what a killed Write left in dir.
func Sweep(dir string) error {
	temp := filepath.Join(dir, draft)
	if !Exists(temp) {
		return nil
	}
	unlock, err := lockFolder(dir)
	if err != nil {
		return IgnoreAbsent(err)
	}
	defer unlock()
	return IgnoreAbsent(os.Remove(temp))
}

// List returns the paths of the files in dir. An absent folder has none.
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
