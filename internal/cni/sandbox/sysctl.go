package sandbox

import (
	"golang.org/x/sys/unix"

	"twill/internal/linux/sysctl"
	"twill/internal/smallfile"
)

const sysctlDir = "/proc/sys/"

// Sysctl sets a key under /proc/sys, such as "net/ipv4/ip_forward", in the
// calling thread's namespace. It writes only to change a value, because some
// writes have side effects even when they change nothing.
func Sysctl(key, value string) error {
	if current, err := sysctl.Proc.Read(key); err == nil && current == value {
		return nil
	}
	return smallfile.WriteAt(unix.AT_FDCWD, sysctlDir+key, []byte(value))
}
