package ipsec

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"twill/internal/linux/kernel"
	"twill/internal/subsystem"
)

// Remove ends charon, and removes its files, the policies and the SAs.
func (b *ipsec) Remove(_ context.Context, removal *subsystem.Removal) error {
	if b.daemon != nil {
		b.daemon.Cancel()
		b.ike.running.Lock()
		defer b.ike.running.Unlock()
	}
	// An agent that was killed left charon's own file too.
	if _, err := os.Stat(configPath()); err == nil && checkPorts() == nil {
		if info, err := os.Lstat(pidFile); err == nil && info.Mode().IsRegular() {
			removal.Files(pidFile)
		}
	}
	removal.Files(configPath(), socketPath())
	// Flannel has no use for the device. Otherwise it goes with the plan.
	if link, err := netlink.LinkByName(deviceName); err == nil && removal.ToFlannel && link.Attrs().Alias == kernel.OwnAlias() {
		removal.Do("the device "+deviceName, func() error { return netlink.LinkDel(link) })
	}

	policies, err := readPolicies()
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil
	}
	for _, p := range policies {
		if p.isOwn() {
			removal.Do(fmt.Sprint("the XFRM policy ", p), p.remove)
		}
	}
	sas, listErr := kernel.Dump(func() ([]netlink.XfrmState, error) { return netlink.XfrmStateList(netlink.FAMILY_ALL) })
	for _, sa := range sas {
		if uint32(sa.Ifid) == interfaceID() {
			removal.Do(fmt.Sprintf("the SA %#x from %s to %s", sa.Spi, sa.Src, sa.Dst), func() error { return removeSA(&sa) })
		}
	}
	return errors.Join(err, listErr)
}

// removeSA also takes the placeholder that the kernel makes for a packet with no
// SA. That has no SPI to delete it by, until it is given one.
func removeSA(sa *netlink.XfrmState) (err error) {
	if sa.Spi == 0 {
		if sa, err = netlink.XfrmStateAllocSpi(sa); err != nil {
			return err
		}
	}
	if err := netlink.XfrmStateDel(sa); !errors.Is(err, unix.ESRCH) { // It may have just expired.
		return err
	}
	return nil
}
