// Package sandbox works inside a pod's network namespace: it gives an
// interface its addresses and routes, and checks that it still has them.
package sandbox

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"twill/internal/cni"
	"twill/internal/linux/kernel"
)

// A Sandbox is an open network namespace. Its Handle speaks netlink inside it.
type Sandbox struct {
	*netlink.Handle
	path      string
	namespace netns.NsHandle
}

// Open opens the namespace at path.
func Open(path string) (*Sandbox, error) {
	s, err := openIfPresent(path)
	if s == nil && err == nil {
		err = cni.Errorf(types.ErrInvalidNetNS, "CNI_NETNS %q is not a network namespace; the pod may have been deleted", path)
	}
	return s, err
}

// openIfPresent is Open, but returns nil if the namespace is gone.
func openIfPresent(path string) (*Sandbox, error) {
	namespace, err := netns.GetFromPath(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("open the network namespace %s: %w", path, err)
	}
	// A reboot or an unmount leaves a plain file where the namespace was.
	if kind, err := unix.IoctlRetInt(int(namespace), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return nil, namespace.Close()
	}
	handle, err := netlink.NewHandleAt(namespace, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("enter the network namespace %s: %w", path, err), namespace.Close())
	}
	return &Sandbox{Handle: handle, path: path, namespace: namespace}, nil
}

// Close releases the namespace.
func (s *Sandbox) Close() {
	s.Handle.Close()
	_ = s.namespace.Close()
}

// Fd names the namespace to netlink.
func (s *Sandbox) Fd() netlink.NsFd { return netlink.NsFd(s.namespace) }

// Do runs work on a thread inside the namespace, where /proc/sys/net is the pod's.
func (s *Sandbox) Do(work func() error) error {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		return fmt.Errorf("open the node's network namespace: %w", err)
	}
	defer func() { _ = home.Close() }()
	if err := netns.Set(s.namespace); err != nil {
		return fmt.Errorf("enter the network namespace %s: %w", s.path, err)
	}
	err = work()
	if err := netns.Set(home); err != nil {
		panic(err) // Whatever came next would change the pod in place of the node.
	}
	runtime.UnlockOSThread()
	return err
}

// Link finds one of the pod's interfaces.
func (s *Sandbox) Link(name string) (netlink.Link, error) {
	link, err := s.LinkByName(name)
	if err != nil {
		return nil, fmt.Errorf("find the pod's interface %s: %w", name, err)
	}
	return link, nil
}

// WithLink runs work on an interface in the namespace at path.
func WithLink(path, name string, work func(*Sandbox, netlink.Link) error) error {
	s, err := Open(path)
	if err != nil {
		return err
	}
	defer s.Close()
	link, err := s.Link(name)
	if err != nil {
		return err
	}
	return work(s, link)
}

// WithLinkIfPresent is WithLink, but does nothing if the namespace or the interface is gone.
func WithLinkIfPresent(path, name string, work func(*Sandbox, netlink.Link) error) error {
	s, err := openIfPresent(path)
	if s == nil {
		return err
	}
	defer s.Close()
	link, err := kernel.FindLink(s.Handle, name)
	if link == nil {
		return err
	}
	return work(s, link)
}

// RequireFree fails if the pod has an interface of this name.
func (s *Sandbox) RequireFree(name string) error {
	link, err := kernel.FindLink(s.Handle, name)
	if link != nil {
		return cni.Errorf(types.ErrInvalidEnvironmentVariables, "CNI_IFNAME: the pod already has an interface %s; DEL it first, or choose another name", name)
	}
	return err
}
