// Package atomicfile replaces files in one step, so that neither a reader nor a
// killed writer leaves part of one.
package atomicfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"twill/internal/smallfile"
)

// tempName is the one temporary file of a folder. Writers take turns at it, so
// killed ones leave no more than that.
const tempName = ".draft"

// Write replaces a file, and makes its folder if need be. The folder is open to
// other users only if the file is. The content outlasts a power loss.
func Write(path string, content []byte, mode fs.FileMode) error {
	dirMode := fs.FileMode(0o700)
	if mode&0o004 != 0 {
		dirMode = 0o755
	}
	return replace(path, content, dirMode, func(file *os.File) error { return cmp.Or(file.Chmod(mode), file.Sync()) })
}

// WriteUnsynced is Write without the wait for the disk, for a private file that
// describes a pod. A power loss ends the pod, and may leave the file cut short.
func WriteUnsynced(path string, content []byte) error {
	return replace(path, content, 0o755, func(*os.File) error { return nil })
}

// WriteJSONUnsynced is WriteUnsynced for a value.
func WriteJSONUnsynced[T any](path string, value T) error {
	content, err := json.Marshal(value)
	if err != nil {
		return fmt.Errorf("encode %s: %w", path, err)
	}
	return WriteUnsynced(path, content)
}

func replace(path string, content []byte, dirMode fs.FileMode, finish func(*os.File) error) error {
	dir := filepath.Dir(path)
	unlock, err := smallfile.LockFolder(dir)
	if errors.Is(err, fs.ErrNotExist) {
		if err = os.MkdirAll(dir, dirMode); err == nil {
			unlock, err = smallfile.LockFolder(dir)
		}
	}
	if err == nil {
		defer unlock()
		temp := filepath.Join(dir, tempName)
		if err = create(temp, content, finish); err == nil {
			err = unix.Rename(temp, path)
		}
		if err != nil {
			_ = unix.Unlink(temp)
		}
	}
	if err != nil {
		// The error names neither the step nor the temporary file, so that one fault always reads the same.
		return &fs.PathError{Op: "save", Path: path, Err: cmp.Or(errors.Unwrap(err), err)}
	}
	return nil
}

func create(path string, content []byte, finish func(*os.File) error) error {
	const flags = unix.O_WRONLY | unix.O_CREAT | unix.O_EXCL
	fd, err := smallfile.Open(unix.AT_FDCWD, path, flags)
	// What a killed writer left may have another mode.
	if errors.Is(err, fs.ErrExist) && unix.Unlink(path) == nil {
		fd, err = smallfile.Open(unix.AT_FDCWD, path, flags)
	}
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), path)
	if _, err = file.Write(content); err == nil {
		err = finish(file)
	}
	return cmp.Or(err, file.Close())
}

// Remove deletes the file at path if it is there, and sweeps its folder.
func Remove(path string) error {
	if err := smallfile.IgnoreAbsent(unix.Unlink(path)); err != nil {
		return &fs.PathError{Op: "remove", Path: path, Err: err}
	}
	return Sweep(filepath.Dir(path))
}

// Sweep deletes what a killed writer left in dir.
func Sweep(dir string) error {
	temp := filepath.Join(dir, tempName)
	if !smallfile.Exists(temp) {
		return nil
	}
	unlock, err := smallfile.LockFolder(dir)
	if err != nil {
		return smallfile.IgnoreAbsent(err)
	}
	defer unlock()
	return smallfile.IgnoreAbsent(os.Remove(temp))
}
