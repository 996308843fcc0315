package smallfile

import (
	"os"

	"golang.org/x/sys/unix"
)

// A Polled is a file in /proc that is read again and again. It stays open,
// because looking up its path costs far more than reading it.
type Polled struct {
	Path string

	file *os.File
	data []byte
}

// Read returns the file's present content, which is valid until the next Read.
func (p *Polled) Read() (_ []byte, err error) {
	if p.file != nil {
		if p.data, err = readAll(int(p.file.Fd()), p.Path, p.data); err == nil {
			return p.data, nil
		}
		_ = p.file.Close() // Its module was unloaded, and may be back.
		p.file = nil
	}
	fd, err := Open(unix.AT_FDCWD, p.Path, unix.O_RDONLY)
	if err != nil {
		return nil, err
	}
	p.file = os.NewFile(uintptr(fd), p.Path)
	p.data, err = readAll(fd, p.Path, p.data)
	return p.data, err
}
