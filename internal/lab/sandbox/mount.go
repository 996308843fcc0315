package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

type mount struct {
	source, fstype, target, data string
	flags                        uintptr
}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := os.MkdirAll(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(cmp.Or(m.source, m.fstype), m.target, m.fstype, m.flags, m.data); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	return nil
}

// mountSys mounts a /sys that shows this thread's network devices, with an
// empty BPF file system.
func mountSys() error {
	if err := mountAll(mount{fstype: "sysfs", target: "/sys"}); err != nil {
		return err
	}
	err := mountAll(mount{fstype: "bpf", target: "/sys/fs/bpf"})
	if errors.Is(err, unix.EPERM) {
		return nil // A user namespace can't use eBPF at all.
	}
	return err
}

// mountHost gives this thread's mount namespace the state directories of a
// machine that has just been installed.
func mountHost() error {
	// The new /run is built aside, because it hides the directories that it
	// has to carry along. /var/lib is about to be covered anyway.
	const aside = "/var/lib"
	err := mountAll(
		mount{fstype: "tmpfs", target: aside},
		mount{source: TempDir, target: aside + "/tmp", flags: unix.MS_BIND},
		mount{source: netnsDir, target: aside + "/netns", flags: unix.MS_BIND | unix.MS_REC},
		mount{source: aside, target: "/run", flags: unix.MS_MOVE},
		mount{fstype: "tmpfs", target: "/var/lib"},
	)
	if err != nil {
		return err
	}
	return errors.Join(mountCopy("/etc", "cni", "kube-flannel"), mountCopy("/opt", "cni"), mountSys())
}

// mountCopy keeps changes to dir away from the machine, and empties some of
// its subdirectories.
func mountCopy(dir string, empty ...string) error {
	upper, work := "/run/.copies"+dir+"/upper", "/run/.copies"+dir+"/work"
	if err := errors.Join(os.MkdirAll(upper, 0o755), os.MkdirAll(work, 0o755)); err != nil {
		return err
	}
	mounts := []mount{{fstype: "overlay", target: dir, data: "lowerdir=" + dir + ",upperdir=" + upper + ",workdir=" + work}}
	for _, name := range empty {
		mounts = append(mounts, mount{fstype: "tmpfs", target: dir + "/" + name})
	}
	return mountAll(mounts...)
}
