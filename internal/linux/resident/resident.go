// Package resident keeps code that a process no longer runs out of its resident memory.
package resident

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// ReleaseCode unmaps the pages of the program's file, which come back from the page
// cache as they are used. Call it once, early: the initialisers of all libraries have
// then touched most of the file, though an agent runs few of them.
func ReleaseCode() error {
	mappings, err := os.ReadFile("/proc/self/smaps")
	if err != nil {
		return err
	}
	for _, m := range unchanged(string(mappings)) {
		if _, _, errno := unix.Syscall(unix.SYS_MADVISE, m.start, m.end-m.start, unix.MADV_DONTNEED); errno != 0 {
			return os.NewSyscallError("madvise", errno)
		}
	}
	return nil
}

type mapping struct{ start, end uintptr }

// unchanged returns the mappings that are read-only, and equal to their files.
// Relocations and breakpoints make pages anonymous, and would be lost.
func unchanged(smaps string) (found []mapping) {
	var header []string
	for line := range strings.Lines(smaps) {
		switch fields := strings.Fields(line); {
		case !strings.HasSuffix(fields[0], ":"):
			header = fields // Range, permissions, offset, device, inode and path.
		case fields[0] == "Anonymous:" && fields[1] == "0" && header[4] != "0" && (header[1] == "r--p" || header[1] == "r-xp"):
			var m mapping
			if _, err := fmt.Sscanf(header[0], "%x-%x", &m.start, &m.end); err == nil {
				found = append(found, m)
			}
		}
	}
	return found
}
