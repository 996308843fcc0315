package sandbox

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// T is the part of *testing.T that the lab uses. The demo has its own.
type T interface {
	Helper()
	Cleanup(f func())
	Failed() bool
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// A Namespace is a network namespace, with a mount namespace if it is a host.
type Namespace struct {
	t      T
	path   string
	net    *os.File
	mounts *os.File // nil if it shares the sandbox's

	netlink func() (*netlink.Handle, error)
	close   sync.Once
}

var lastNamespace atomic.Int64

// NewNet makes a network namespace with only its loopback device, which is up.
// It lasts until Close, or the end of the test.
func NewNet(t T) *Namespace {
	t.Helper()
	return newNamespace(t, unix.CLONE_NEWNET)
}

// NewHost is NewNet with an empty /run, /var/lib, /etc/cni, /opt/cni and
// /sys/fs/bpf, and its own /sys, /etc and /opt.
func NewHost(t T) *Namespace {
	t.Helper()
	return newNamespace(t, unix.CLONE_NEWNET|unix.CLONE_NEWNS)
}

// Isolate moves the calling test's goroutine into a new network namespace for
// the rest of its life. Subtests and other goroutines don't follow, but
// sockets and child processes stay where they were made.
func Isolate(t T) *Namespace {
	t.Helper()
	ns := NewNet(t)
	runtime.LockOSThread()
	if err := ns.join(); err != nil {
		t.Fatalf("%v", err)
	}
	return ns
}

func newNamespace(t T, flags int) *Namespace {
	t.Helper()
	if !Inside() {
		t.Fatalf("namespaces are made only in a sandbox: call sandbox.Main from TestMain")
	}
	ns := &Namespace{t: t, path: filepath.Join(netnsDir, fmt.Sprintf("ns%d-%d", os.Getpid(), lastNamespace.Add(1)))}
	ns.netlink = sync.OnceValues(func() (h *netlink.Handle, err error) {
		err = ns.Do(func() (err error) {
			h, err = netlink.NewHandle(unix.NETLINK_ROUTE)
			return err
		})
		return h, err
	})
	if err := onSpareThread(func() error { return ns.create(flags) }); err != nil {
		t.Fatalf("make a namespace: %v", err)
	}
	t.Cleanup(ns.Close)
	return ns
}

func (ns *Namespace) create(flags int) (err error) {
	if err := unix.Unshare(flags); err != nil {
		return fmt.Errorf("unshare: %w", err)
	}
	if err := os.WriteFile(ns.path, nil, 0o600); err != nil {
		return err
	}
	if err := unix.Mount("/proc/thread-self/ns/net", ns.path, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("mount %s: %w", ns.path, err)
	}
	if ns.net, err = os.Open("/proc/thread-self/ns/net"); err != nil {
		return err
	}
	if flags&unix.CLONE_NEWNS != 0 {
		if ns.mounts, err = os.Open("/proc/thread-self/ns/mnt"); err != nil {
			return err
		}
		if err := mountHost(); err != nil {
			return err
		}
	}
	return resetNetwork()
}

// resetNetwork raises the loopback device, and undoes the settings that a new
// namespace inherits from the machine.
func resetNetwork() error {
	return errors.Join(
		setSysctl("net/ipv4/ip_forward", "0"),
		setSysctl("net/ipv4/conf/all/rp_filter", "0"),
		setSysctl("net/ipv4/conf/default/rp_filter", "0"),
		netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}),
	)
}

func setSysctl(key, value string) error {
	return os.WriteFile("/proc/sys/"+key, []byte(value), 0)
}

// Close lets go of the namespace. The kernel removes it, in its own time, once
// no process or socket is left in it.
func (ns *Namespace) Close() {
	ns.close.Do(func() {
		if h, err := ns.netlink(); err == nil {
			h.Close()
		}
		// A test may have removed the path itself, as a runtime does.
		_ = unix.Unmount(ns.path, unix.MNT_DETACH)
		_ = os.Remove(ns.path)
		_ = ns.net.Close()
		_ = ns.mounts.Close()
	})
}

// Path names the network namespace, anywhere in the sandbox.
func (ns *Namespace) Path() string { return ns.path }

// Nsenter returns a command that opens a shell in the namespace from outside
// the sandbox.
func (ns *Namespace) Nsenter() string {
	if ns.mounts == nil {
		return fmt.Sprintf("nsenter --net=%s/fd/%d", outerProc, ns.Fd())
	}
	return fmt.Sprintf("nsenter --net=%[1]s/fd/%[2]d --mount=%[1]s/fd/%[3]d --pid=%[1]s/ns/pid", outerProc, ns.Fd(), ns.mounts.Fd())
}

// Fd is a descriptor of the network namespace, valid until Close.
func (ns *Namespace) Fd() int { return int(ns.net.Fd()) }

// Netlink returns a handle on the namespace's links, addresses and routes,
// for use from any goroutine until Close.
func (ns *Namespace) Netlink() *netlink.Handle {
	ns.t.Helper()
	h, err := ns.netlink()
	if err != nil {
		ns.t.Fatalf("open netlink: %v", err)
	}
	return h
}

// Do calls f inside the namespace. The files, sockets and processes that f
// opens belong to the namespace; the goroutines that it starts don't.
// f may call t.Fatal.
func (ns *Namespace) Do(f func() error) error {
	return onSpareThread(func() error {
		if err := ns.join(); err != nil {
			return err
		}
		return f()
	})
}

// Must is Do, and fails the test on an error.
func (ns *Namespace) Must(f func() error) {
	ns.t.Helper()
	if err := ns.Do(f); err != nil {
		ns.t.Fatalf("%v", err)
	}
}

func (ns *Namespace) join() error {
	if err := unix.Setns(ns.Fd(), unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("enter %s: %w", ns.path, err)
	}
	if ns.mounts == nil {
		return nil
	}
	dir, err := unix.Getwd()
	if err != nil {
		return err
	}
	// Threads share a root and a working directory until they ask not to.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return fmt.Errorf("unshare: %w", err)
	}
	if err := unix.Setns(int(ns.mounts.Fd()), unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("enter the mounts of %s: %w", ns.path, err)
	}
	_ = unix.Chdir(dir) // The host may hide it, which leaves the thread in /.
	return nil
}

// onSpareThread calls f on a thread that ends with it. If f panics or ends its
// goroutine, as test failures do, so does the caller.
func onSpareThread(f func() error) error {
	done := make(chan func() error)
	go func() {
		runtime.LockOSThread()
		outcome := func() error { runtime.Goexit(); return nil }
		defer func() {
			if p := recover(); p != nil {
				if _, isBug := p.(runtime.Error); isBug {
					panic(p) // Here it keeps its stack.
				}
				outcome = func() error { panic(p) }
			}
			done <- outcome
		}()
		err := f()
		outcome = func() error { return err }
	}()
	return (<-done)()
}
