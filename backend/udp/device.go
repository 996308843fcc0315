package udp

import (
	"fmt"

	"twill/internal/journal"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"golang.zx2c4.com/wireguard/tun"
)

// device is the kernel.Kind of the tun device. It outlives the agent, so that
// during a restart pods see a pause and not an unreachable network.
type device struct{}

func (device) Template(attrs netlink.LinkAttrs) netlink.Link {
	attrs.MTU = 0 // A tun device is made with none given, so it must be set afterwards.
	return &netlink.Tuntap{LinkAttrs: attrs, Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR}
}

func (device) Mismatch(existing netlink.Link) string {
	if link, ok := existing.(*netlink.Tuntap); !ok || link.Mode != netlink.TUNTAP_MODE_TUN {
		return "not a tun device"
	}
	return ""
}

// attach opens the device with offloads on: the kernel hands over, and takes,
// up to 64 KiB of a flow in one call.
func attach() (tun.Device, error) {
	// TUNSETIFF would make a device that is missing, which is the loop's job.
	if _, err := netlink.LinkByName(deviceName); err != nil {
		return nil, fmt.Errorf("%w for the device %s", journal.ErrWaiting, deviceName)
	}
	request, err := unix.NewIfreq(deviceName)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("opening /dev/net/tun: %w; give the agent's container that device", err)
	}
	if err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err == nil {
		// A device that Flannel made lasts only while it is open.
		err = unix.IoctlSetInt(fd, unix.TUNSETPERSIST, 1)
	}
	if err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("attaching to %s: %w; stop the flanneld or other agent that holds it", deviceName, err)
	}
	attached, _, err := tun.CreateUnmonitoredTUNFromFD(fd)
	if err != nil {
		return nil, fmt.Errorf("turning on the offloads of %s: %w", deviceName, err)
	}
	return attached, nil
}

// readiness returns a function that reports whether a read would return at once.
func readiness(attached tun.Device) func() bool {
	raw, _ := attached.File().SyscallConn() // It fails only for a nil file.
	request := []unix.PollFd{{Events: unix.POLLIN}}
	poll := func(fd uintptr) {
		request[0].Fd = int32(fd)
		_, _ = unix.Poll(request, 0) // A failure leaves the answer at no.
	}
	return func() bool {
		request[0].Revents = 0
		return raw.Control(poll) == nil && request[0].Revents&unix.POLLIN != 0
	}
}
