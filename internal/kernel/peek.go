package kernel

import (
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// PeekFile is os.ReadFile for the small files that every heartbeat reads. That
// one registers each with the poller, which wakes a thread, at an idle node's expense.
func PeekFile(path string) ([]byte, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	file := os.NewFile(uintptr(fd), path)
	defer file.Close()
	return io.ReadAll(file)
}
