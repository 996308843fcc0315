package resident

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

func TestReleaseCodeDropsOnlyPagesThatEqualTheirFile(t *testing.T) {
	const size = 32 << 20
	path := filepath.Join(t.TempDir(), "program")
	content := bytes.Repeat([]byte{1}, size)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	code, codeErr := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_POPULATE)
	relocated, relocatedErr := unix.Mmap(int(file.Fd()), 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	if err := errors.Join(codeErr, relocatedErr); err != nil {
		t.Fatal(err)
	}
	relocated[0] = 2
	if err := unix.Mprotect(relocated, unix.PROT_READ); err != nil {
		t.Fatal(err)
	}

	before := residentFiles(t)
	if err := ReleaseCode(); err != nil {
		t.Fatal(err)
	}
	if after := residentFiles(t); after+size/2 > before {
		t.Errorf("files took %d bytes, and still take %d", before, after)
	}
	if !bytes.Equal(code, content) || relocated[0] != 2 {
		t.Error("a mapping has changed")
	}
}

func residentFiles(t *testing.T) uint64 {
	self, selfErr := procfs.Self()
	status, err := self.NewStatus()
	if err := errors.Join(selfErr, err); err != nil {
		t.Fatal(err)
	}
	return status.RssFile + status.RssShmem
}
