// Package smallfile reads and locks files without offering them to Go's poller,
// as os.OpenFile does. That is five system calls and a woken thread: most of what
// a small file costs, for each pod and on each heartbeat.
package smallfile

import (
	"errors"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// Open returns the descriptor of a file, whose path starts from an open folder.
func Open(dir int, path string, flags int) (int, error) {
	for {
		fd, err := unix.Openat(dir, path, flags|unix.O_CLOEXEC, 0o600)
		if err == nil {
			return fd, nil
		} else if !errors.Is(err, unix.EINTR) {
			return 0, &fs.PathError{Op: "open", Path: path, Err: err}
		}
	}
}

func withFile(dir int, path string, flags int, use func(*os.File) error) error {
	fd, err := Open(dir, path, flags)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), path)
	if err := use(file); err != nil {
		_ = file.Close()
		return err
	}
	return file.Close()
}

// Read is os.ReadFile.
func Read(path string) (data []byte, err error) {
	err = withFile(unix.AT_FDCWD, path, unix.O_RDONLY, func(file *os.File) (err error) {
		data, err = io.ReadAll(file)
		return err
	})
	return data, err
}

// WriteAt sets a sysctl, whose path starts from an open folder.
func WriteAt(dir int, path string, data []byte) error {
	return withFile(dir, path, unix.O_WRONLY, func(file *os.File) error {
		_, err := file.Write(data)
		return err
	})
}

// Overwrite changes a file in place, for a hint that may be damaged. Ext4 would
// start writing to the disk if the file were replaced or emptied.
func Overwrite(path string, data []byte) error {
	return withFile(unix.AT_FDCWD, path, unix.O_WRONLY|unix.O_CREAT, func(file *os.File) error {
		if _, err := file.Write(data); err != nil {
			return err
		}
		return file.Truncate(int64(len(data)))
	})
}
