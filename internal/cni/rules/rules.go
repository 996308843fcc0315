package rules

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/cnistate/statefile"
	"twill/internal/linux/nft"
)

// locked runs work under the lock, and closes the connection only after
// releasing it: closing waits for the kernel to free whatever was deleted.
func locked(work func(*nft.Conn) error) error {
	conn, err := nft.Open()
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	unlock, err := statefile.Lock(lockPath)
	if err != nil {
		return err
	}
	defer unlock()
	return work(conn)
}

// Add puts an entry in force. If it fails, Remove cleans up.
func Add(entry Entry) error {
	if entry.empty() {
		return nil
	}
	return add(entry)
}

// AddWithLocalhost is Add, and also lets localhost reach the entry's ports
// through a link, while still keeping that link's traffic from localhost.
func AddWithLocalhost(entry Entry, link string) error {
	guard := Entry{Kind: loopback, ID: cnistate.ID{IfName: link}, HostLink: link}
	closed := !sandbox.SysctlIs(routeLocalnet(link), "1")
	guard.Opened = closed
	if err := add(entry, guard); err != nil || !closed {
		return err
	}
	return sandbox.Sysctl(routeLocalnet(link), "1")
}

func routeLocalnet(link string) string { return "net/ipv4/conf/" + link + "/route_localnet" }

func add(entries ...Entry) error {
	err := locked(func(conn *nft.Conn) error {
		replaces := false
		for _, entry := range entries {
			known := statefile.Exists(entry.path())
			if entry.Kind == loopback && known && !entry.Opened {
				continue
			}
			replaces = replaces || known
			entry.Version, entry.Added = formatVersion, time.Now().UnixNano()
			if err := statefile.WriteJSON(entry.path(), entry); err != nil {
				return err
			}
		}
		if !replaces && forEachTable(conn, entries, addPart) == nil {
			return forgetStaleFlows(entries, nil)
		}
		// The table is missing or altered, or another pod has one of the ports.
		_, err := converge(conn, nil)
		return err
	})
	if err != nil {
		return fmt.Errorf("set up the pod's nftables rules: %w", err)
	}
	return nil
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
func forEachTable(conn *nft.Conn, entries []Entry, use func(nft.Shared, nft.Ruleset) error) error {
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
func converge(conn *nft.Conn, doomed func(Entry) bool) (repaired bool, err error) {
	kept, ended, err := survey(doomed)
	if err != nil {
		return false, err
	}
	var restored []Entry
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
	if err := forgetStaleFlows(restored, ended); err != nil {
		return repaired, err
	}
	for _, entry := range ended {
		if err := statefile.Remove(entry.path()); err != nil {
			return repaired, err
		}
	}
	return repaired, statefile.Sweep(Dir)
}

// survey reads the entries. Those end that are doomed, or whose links are gone.
func survey(doomed func(Entry) bool) (kept, ended []Entry, err error) {
	entries, err := List()
	if err != nil {
		return nil, nil, err
	}
	probe, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socket", err)
	}
	defer func() { _ = unix.Close(probe) }()
	for _, entry := range entries {
		if doomed != nil && doomed(entry) || linkIsGone(probe, entry.HostLink) {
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
func Remove(id cnistate.ID, kinds ...Kind) error {
	if !slices.ContainsFunc(kinds, func(kind Kind) bool { return Has(id, kind) }) {
		return statefile.Sweep(Dir)
	}
	return RemoveWhere(func(e Entry) bool { return e.ID == id && slices.Contains(kinds, e.Kind) })
}

// RemoveWhere ends the entries that are doomed.
func RemoveWhere(doomed func(Entry) bool) error {
	if !statefile.Exists(Dir) {
		return nil
	}
	return locked(func(conn *nft.Conn) error {
		_, err := converge(conn, doomed)
		return err
	})
}

// Check fails unless an entry is in force. Its Exempt is taken from ADD's
// record, since subnet.env may have changed.
func Check(entry Entry) error {
	if entry.empty() {
		return nil
	}
	recorded, found, err := statefile.ReadJSON[Entry](entry.path())
	if err != nil {
		return err
	}
	if !found {
		return fmt.Errorf("the pod's nftables rules are not on record in %s", entry.path())
	}
	entry.Exempt = recorded.Exempt
	return locked(func(conn *nft.Conn) error { return forEachTable(conn, []Entry{entry}, nft.Shared.Holds) })
}

// Replay makes the tables match the entries, and reports whether they were wrong.
// It returns statefile.ErrLocked rather than wait for a plugin.
func Replay(conn *nft.Conn) (repaired bool, err error) {
	// Either no pod has needed a rule, or this process cannot see the entries.
	if !statefile.Exists(Dir) {
		return false, nil
	}
	unlock, err := statefile.TryLock(lockPath)
	if err != nil {
		return false, err
	}
	defer unlock()
	return converge(conn, nil)
}

// RemoveAll deletes the tables and every entry, so ending the host ports and
// ipMasq of the pods that twill attached. First it closes each link that twill
// opened to localhost's traffic, through setSysctl, which takes a key under
// /proc/sys.
func RemoveAll(setSysctl func(key, value string) error) error {
	return locked(func(conn *nft.Conn) error {
		entries, err := List()
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if !entry.Opened {
				continue
			}
			if err := statefile.IgnoreAbsent(setSysctl(routeLocalnet(entry.HostLink), "0")); err != nil {
				return fmt.Errorf("close %s to localhost's traffic: %w", entry.HostLink, err)
			}
		}
		if _, err := converge(conn, func(Entry) bool { return true }); err != nil {
			return err
		}
		return os.RemoveAll(Dir)
	})
}
