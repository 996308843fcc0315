// Package sandbox seals a program off from its machine, and makes namespaces
// inside the seal. It imports nothing of Kubernetes, so any unit test can
// afford it.
package sandbox

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// These directories are in memory, end with the sandbox, and are the same in
// every namespace inside it.
const (
	TempDir  = "/run/tmp" // also $TMPDIR
	netnsDir = "/run/netns"
)

// StageVar tells a program that it is in a sandbox. Without it, a child of the
// sandbox makes one of its own.
const StageVar = "TWILL_SANDBOX"

const (
	stageStarting = "starting"
	stageSealed   = "sealed"
)

// /proc/self describes the main thread, so no goroutine may take that thread
// into another namespace.
func init() { runtime.LockOSThread() }

// Main runs a package's tests in a sandbox:
//
//	func TestMain(m *testing.M) { sandbox.Main(m) }
func Main(m *testing.M) {
	Enter()
	os.Exit(m.Run())
}

// Inside reports whether this process is in a sandbox.
func Inside() bool { return os.Getenv(StageVar) != "" }

// Enter runs this program again as the first process of new network, mount
// and PID namespaces, and returns only there. The kernel ends every process
// inside when either copy ends, however it ends. A user who is not root gets
// a user namespace too, in which everything but eBPF works.
//
// Call it from the main goroutine.
func Enter() {
	switch os.Getenv(StageVar) {
	case stageSealed:
	case stageStarting:
		if err := furnish(); err != nil {
			die(fmt.Errorf("set up the sandbox: %w", err))
		}
	default:
		status, err := runSealed()
		if err != nil {
			die(fmt.Errorf("start the sandbox: %w; run as root, or allow user namespaces", err))
		}
		os.Exit(status)
	}
}

func die(err error) {
	fmt.Fprintln(os.Stderr, err)
	os.Exit(1)
}

func runSealed() (status int, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	cmd := exec.Command(self, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	cmd.Env = append(os.Environ(), StageVar+"="+stageStarting)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
		Pdeathsig:  unix.SIGKILL,
	}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return 0, err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s) // It may have just ended.
		}
	}()

	err = cmd.Wait()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return max(exit.ExitCode(), 1), nil
	}
	return 0, err
}

// outerProc is this process's directory in the machine's own /proc.
var outerProc string

// furnish gives the new namespaces their own /proc, /sys and /run.
func furnish() (err error) {
	if os.Getpid() != 1 {
		return fmt.Errorf("%s is set outside a sandbox; unset it", StageVar)
	}
	if outerProc, err = filepath.EvalSymlinks("/proc/self"); err != nil {
		return err
	}
	err = mountAll(
		mount{target: "/", flags: unix.MS_REC | unix.MS_PRIVATE},
		mount{fstype: "proc", target: "/proc"},
		mount{fstype: "tmpfs", target: "/run"},
		mount{fstype: "tmpfs", target: TempDir},
		mount{fstype: "tmpfs", target: netnsDir},
		// Hosts must see the namespaces that are made after them.
		mount{target: netnsDir, flags: unix.MS_SHARED},
	)
	if err != nil {
		return err
	}
	return errors.Join(
		mountSys(),
		resetNetwork(),
		os.Setenv("TMPDIR", TempDir),
		os.Setenv(StageVar, stageSealed),
		// An ordinary user's PATH often lacks the network tools.
		os.Setenv("PATH", os.Getenv("PATH")+":/usr/sbin:/sbin"),
	)
}
