package cni_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// runUntil runs a command under ptrace, and kills it just before its nth step:
// a system call that changes a file or the network. The plugin so needs no
// hooks for tests, and a new step cannot go untested. It returns how many steps
// were begun. Call it on a locked thread.
func runUntil(cmd *exec.Cmd, nth int) (steps int, err error) {
	// Real files, since nothing will call Wait to end the copying that others need.
	input, feed, err := os.Pipe()
	if err != nil {
		return 0, err
	}
	defer input.Close()
	_, err = io.Copy(feed, cmd.Stdin)
	if err := errors.Join(err, feed.Close()); err != nil {
		return 0, err
	}
	cmd.Stdin, cmd.Stderr, cmd.SysProcAttr = input, nil, &syscall.SysProcAttr{Ptrace: true, Setpgid: true}
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	pid := cmd.Process.Pid
	defer func() { _ = cmd.Process.Release() }()

	var last syscallInfo
	for first := true; ; first = false {
		var status unix.WaitStatus
		thread, err := unix.Wait4(-pid, &status, unix.WALL, nil)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return steps, err
		case thread == pid && status.Exited() && status.ExitStatus() != 0:
			return steps, fmt.Errorf("the plugin failed after %d steps", steps)
		case thread == pid && !status.Stopped():
			return steps, nil
		case !status.Stopped() || steps == nth:
			continue
		case first:
			if err := unix.PtraceSetOptions(pid, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_TRACECLONE|unix.PTRACE_O_EXITKILL); err != nil {
				return 0, err
			}
		}
		signal := status.StopSignal()
		// The kernel restarts some calls for as long as it is busy, and they count once.
		if call := entering(thread); call.isStep(thread) && call != last {
			last = call
			if steps++; steps == nth {
				if err := unix.Kill(pid, unix.SIGKILL); err != nil {
					return steps, err
				}
				continue
			}
		}
		if signal&^0x80 == unix.SIGTRAP || signal == unix.SIGSTOP {
			signal = 0 // These are ptrace's own.
		}
		_ = unix.PtraceSyscall(thread, int(signal)) // The thread may have ended with its process.
	}
}

// syscallInfo is the start of struct ptrace_syscall_info.
type syscallInfo struct {
	op     uint8
	_      [23]byte
	number uint64
	args   [6]uint64
}

// entering returns the system call that a stopped thread is about to make, or the zero value.
func entering(thread int) (info syscallInfo) {
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_SYSCALL_INFO, uintptr(thread), unsafe.Sizeof(info), uintptr(unsafe.Pointer(&info)), 0, 0)
	if errno != 0 || info.op != unix.PTRACE_SYSCALL_INFO_ENTRY {
		return syscallInfo{}
	}
	return info
}

func (info syscallInfo) isStep(thread int) bool {
	peek := func(address uint64) uint64 {
		var word [8]byte
		_, _ = unix.PtracePeekData(thread, uintptr(address), word[:])
		return binary.NativeEndian.Uint64(word[:])
	}
	// Questions to netlink change nothing. Nftables' changes come in batches,
	// whose first message has the number of RTM_NEWLINK.
	changes := func(message uint64) bool {
		kind := uint16(peek(message + 4))
		return kind < unix.NFNL_SUBSYS_CTNETLINK<<8 && kind%4 != unix.RTM_GETLINK%4
	}
	switch info.number {
	case unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2, unix.SYS_UNLINKAT, unix.SYS_FTRUNCATE:
		return true
	case unix.SYS_WRITE:
		// The Go runtime also writes, to wake its own threads.
		target, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", thread, info.args[0]))
		return strings.HasPrefix(target, "/") || strings.HasPrefix(target, "socket:") && changes(info.args[1])
	case unix.SYS_SENDTO:
		return changes(info.args[1])
	case unix.SYS_SENDMSG:
		return changes(peek(peek(info.args[1] + uint64(unsafe.Offsetof(unix.Msghdr{}.Iov)))))
	}
	return false
}
