// Package smallfile reads and locks files without offering them to Go's poller,
// as os.OpenFile does. That is five system calls and a woken thread: most of what
// a small file costs, for each pod and on each heartbeat.
package smallfile

import (
	"errors"
	"io/fs"
	"os"
	"slices"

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
func Read(path string) ([]byte, error) {
	fd, err := Open(unix.AT_FDCWD, path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	return readAll(fd, path, nil)
}

// readAll reads a file from its start, into data if that has room.
func readAll(fd int, path string, data []byte) ([]byte, error) {
	const room = 512
	for data = data[:0]; ; {
		data = slices.Grow(data, room)
		switch n, err := unix.Pread(fd, data[len(data):cap(data)], int64(len(data))); {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return nil, &fs.PathError{Op: "read", Path: path, Err: err}
		case n == 0:
			return data, nil
		default:
			data = data[:len(data)+n]
		}
	}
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
