// Package podrules keeps the plugin's nftables tables: host ports, ipMasq and
// macspoofchk.
//
// What each attachment needs is an entry on disk, and the tables are a pure
// function of the entries. The plugin changes both under one lock; the agent
// takes the same lock to put the tables back after a firewall reload.
package podrules

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"twill/internal/atomicfile"
	"twill/internal/cnistate"
	"twill/internal/linux/nft"
	"twill/internal/linux/sysctl"
	"twill/internal/smallfile"
)

// locked runs work under the lock, and closes the connection only after
// releasing it: closing waits for the kernel to free whatever was deleted.
func locked(work func(*nft.Conn) error) error {
	conn, err := nft.Open()
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	unlock, err := smallfile.Lock(cnistate.RuleLock)
	if err != nil {
		return err
	}
	defer unlock()
	return work(conn)
}

// Add puts an entry in force. If it fails, Remove cleans up.
func Add(entry cnistate.RuleEntry) error {
	if entry.Empty() {
		return nil
	}
	return add(entry)
}

// AddWithLocalhost is Add, and also lets localhost reach the entry's ports
// through a link, while still keeping that link's traffic from localhost.
func AddWithLocalhost(entry cnistate.RuleEntry, link string) error {
	guard := cnistate.RuleEntry{Kind: cnistate.LoopbackRules, ID: cnistate.ID{IfName: link}, HostLink: link}
	value, _ := sysctl.Proc.Read(routeLocalnet(link)) // If that fails, so will the write.
	closed := value != "1"
	guard.Opened = closed
	if err := add(entry, guard); err != nil || !closed {
		return err
	}
	return sysctl.Proc.Write(routeLocalnet(link), "1")
}

func routeLocalnet(link string) string { return "net/ipv4/conf/" + link + "/route_localnet" }

func add(entries ...cnistate.RuleEntry) error {
	err := locked(func(conn *nft.Conn) error {
		replaces := false
		for _, entry := range entries {
			known := cnistate.HasRuleEntry(entry.ID, entry.Kind)
			if entry.Kind == cnistate.LoopbackRules && known && !entry.Opened {
				continue
			}
			replaces = replaces || known
			if err := entry.Save(); err != nil {
				return err
			}
		}
		if !replaces && forEachTable(conn, entries, addPart) == nil {
			return nil
		}
		// The table is missing or altered, or another pod has one of the ports.
		_, err := converge(conn, nil)
		return err
	})
	if err != nil {
		return fmt.Errorf("set up the pod's nftables rules: %w", err)
	}
	// This takes as long as the table is large, so other pods must not wait for it.
	return deleteStaleFlows(entries, nil)
}

// addPart reads back only the guard of the chains that all pods share. That shows
// a flush, and subtler damage is put right by the agent, or the next DEL.
func addPart(table nft.Shared, part nft.Ruleset) error {
	for _, name := range []string{hostPorts, prerouting, output, postrouting} {
		delete(part.Chains, name)
	}
	return table.Add(part)
}

// forEachTable calls use for each table in which the entries have a share.
func forEachTable(conn *nft.Conn, entries []cnistate.RuleEntry, use func(nft.Shared, nft.Ruleset) error) error {
	for i, part := range plan(entries) {
		if len(part.Chains) == 0 {
			continue
		}
		if err := use(conn.Shared(Tables[i]), part); err != nil {
			return err
		}
	}
	return nil
}

// converge makes the tables match the entries, less those that end. Their files
// go last, so that a killed call can be repeated. It reports whether the tables
// were wrong in more than having those.
func converge(conn *nft.Conn, ends func(cnistate.RuleEntry) bool) (repaired bool, err error) {
	kept, ended, err := partition(ends)
	if err != nil {
		return false, err
	}
	var restored []cnistate.RuleEntry
	for i, want := range plan(kept) {
		difference, err := conn.Shared(Tables[i]).Replace(want)
		if err != nil {
			return false, fmt.Errorf("write nftables table %s: %w", Tables[i], err)
		}
		if difference.Lacked {
			restored = kept
		}
		repaired = repaired || difference.Lacked || difference.Extra && len(ended) == 0
	}
	if err := deleteStaleFlows(restored, ended); err != nil {
		return repaired, err
	}
	for _, entry := range ended {
		if err := entry.Remove(); err != nil {
			return repaired, err
		}
	}
	return repaired, atomicfile.Sweep(cnistate.RuleDir)
}

// partition reads the entries. Those end that ends selects, or whose links are gone.
func partition(ends func(cnistate.RuleEntry) bool) (kept, ended []cnistate.RuleEntry, err error) {
	entries, err := cnistate.RuleEntries()
	if err != nil {
		return nil, nil, err
	}
	probe, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socket", err)
	}
	defer func() { _ = unix.Close(probe) }()
	for _, entry := range entries {
		if ends != nil && ends(entry) || linkIsGone(probe, entry.HostLink) {
			ended = append(ended, entry)
		} else {
			kept = append(kept, entry)
		}
	}
	return kept, ended, nil
}

// linkIsGone asks by ioctl, which unlike netlink does not queue behind other pods' changes.
func linkIsGone(socket int, name string) bool {
	request, err := unix.NewIfreq(name)
	return name != "" && err == nil && errors.Is(unix.IoctlIfreq(socket, unix.SIOCGIFINDEX, request), unix.ENODEV)
}

// Remove ends an attachment's entries of the given kinds. It costs next to
// nothing if there are none.
func Remove(id cnistate.ID, kinds ...cnistate.RuleKind) error {
	if !slices.ContainsFunc(kinds, func(kind cnistate.RuleKind) bool { return cnistate.HasRuleEntry(id, kind) }) {
		return atomicfile.Sweep(cnistate.RuleDir)
	}
	return RemoveWhere(func(e cnistate.RuleEntry) bool { return e.ID == id && slices.Contains(kinds, e.Kind) })
}

// RemoveWhere ends the entries that ends selects.
func RemoveWhere(ends func(cnistate.RuleEntry) bool) error {
	if !smallfile.Exists(cnistate.RuleDir) {
		return nil
	}
	return locked(func(conn *nft.Conn) error {
		_, err := converge(conn, ends)
		return err
	})
}

// Check fails unless an entry is in force. Its Exempt is taken from ADD's
// record, since subnet.env may have changed.
func Check(entry cnistate.RuleEntry) error {
	if entry.Empty() {
		return nil
	}
	recorded, found, err := cnistate.LoadRuleEntry(entry.ID, entry.Kind)
	if err != nil {
		return err
	}
	if !found {
		return fmt.Errorf("the pod's nftables rules are not on record in %s", cnistate.RulePath(entry.ID, entry.Kind))
	}
	entry.Exempt = recorded.Exempt
	return locked(func(conn *nft.Conn) error { return forEachTable(conn, []cnistate.RuleEntry{entry}, nft.Shared.Holds) })
}

// Replay makes the tables match the entries, and reports whether they were wrong.
// It returns smallfile.ErrLocked rather than wait for a plugin.
func Replay(conn *nft.Conn) (repaired bool, err error) {
	// Either no pod has needed a rule, or this process cannot see the entries.
	if !smallfile.Exists(cnistate.RuleDir) {
		return false, nil
	}
	unlock, err := smallfile.TryLock(cnistate.RuleLock)
	if err != nil {
		return false, err
	}
	defer unlock()
	return converge(conn, nil)
}

// CloseLoopback turns route_localnet off again on each link where twill turned it
// on. It must come before the tables go, since they guard those links.
func CloseLoopback(sysctls sysctl.Dir) error {
	entries, err := cnistate.RuleEntries()
	for _, entry := range entries {
		if entry.Opened {
			err = errors.Join(err, smallfile.IgnoreAbsent(sysctls.Write(routeLocalnet(entry.HostLink), "0")))
		}
	}
	return err
}

// Live returns the entries whose links are still there.
func Live() ([]cnistate.RuleEntry, error) {
	kept, _, err := partition(nil)
	return kept, err
}
