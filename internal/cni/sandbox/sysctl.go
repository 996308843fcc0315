package sandbox

import (
	"golang.org/x/sys/unix"

	"twill/internal/smallfile"
)

const sysctlDir = "/proc/sys/"

// Sysctl sets a key under /proc/sys, such as "net/ipv4/ip_forward", in the
// calling thread's namespace. It writes only to change a value, because some
// writes have side effects even when they change nothing.
func Sysctl(key, value string) error {
	if SysctlIs(key, value) {
		return nil
	}
	return smallfile.WriteAt(unix.AT_FDCWD, sysctlDir+key, []byte(value))
}

// SysctlIs reports whether a key under /proc/sys has a value.
func SysctlIs(key, value string) bool {
	current, err := smallfile.Read(sysctlDir + key)
	return err == nil && string(current) == value+"\n"
}
