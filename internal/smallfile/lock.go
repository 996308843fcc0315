package smallfile

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ErrLocked says that another process holds a lock.
var ErrLocked = errors.New("another process holds the lock")

// Lock waits for the lock file at path, making it and its folder if need be.
func Lock(path string) (unlock func(), err error) { return lockFile(path, unix.LOCK_EX) }

// TryLock is Lock, but returns ErrLocked instead of waiting.
func TryLock(path string) (unlock func(), err error) {
	return lockFile(path, unix.LOCK_EX|unix.LOCK_NB)
}

// LockFolder waits for the lock on a folder itself.
func LockFolder(dir string) (unlock func(), err error) {
	return lock(dir, unix.O_DIRECTORY, unix.LOCK_EX)
}

func lockFile(path string, how int) (func(), error) {
	unlock, err := lock(path, unix.O_CREAT, how)
	if !errors.Is(err, fs.ErrNotExist) {
		return unlock, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return nil, err
	}
	return lock(path, unix.O_CREAT, how)
}

func lock(path string, flags, how int) (func(), error) {
	fd, err := Open(unix.AT_FDCWD, path, unix.O_RDONLY|flags)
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
