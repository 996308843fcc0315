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
	"slices"

	"twill/internal/atomicfile"
	"twill/internal/cnistate"
	"twill/internal/linux/nft"
	"twill/internal/linux/sysctl"
	"twill/internal/smallfile"
)

// locked runs work under the lock, and closes the connection only after
// releasing it: closing waits for the kernel to free whatever was deleted.
func locked(work func(*nft.Conn) error) error {
	conn, err := nft.OpenUnwatched()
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
			if entry.Kind == cnistate.LoopbackRules && !entry.Opened {
				if _, intact, _ := cnistate.LoadRuleEntry(entry.ID, entry.Kind); intact {
					continue
				}
			}
			replaces = replaces || known
			if err := entry.Save(); err != nil {
				return err
			}
		}
		listed, err := hasServiceLink()
		if err == nil && !replaces && !listed && forEachTable(conn, entries, settings{marks: marksOf(entries)}, addPart) == nil {
			return nil
		}
		// The table is missing or altered, another pod has one of the ports, or the node's addresses must be read.
		_, err = converge(conn, nil, Moved.DeleteStaleFlows)
		return err
	})
	if err != nil {
		return fmt.Errorf("set up the pod's nftables rules: %w", err)
	}
	// This takes as long as the table is large, so other pods must not wait for it.
	return Moved{current: entries}.DeleteStaleFlows()
}

// addPart reads back only two of the chains that all pods share. They show a flush
// or other marks, and subtler damage is put right by the agent, or the next DEL.
func addPart(table nft.Shared, part nft.Ruleset) error {
	for _, name := range []string{hostPorts, prerouting, output} {
		delete(part.Chains, name)
	}
	return table.Add(part)
}

// forEachTable calls use for each table in which the entries have a share.
func forEachTable(conn *nft.Conn, entries []cnistate.RuleEntry, s settings, use func(nft.Shared, nft.Ruleset) error) error {
	for i, part := range plan(entries, s) {
		if len(part.Chains) == 0 {
			continue
		}
		if err := use(conn.Shared(Tables[i]), part); err != nil {
			return err
		}
	}
	return nil
}

// Remove ends an attachment's entries of the given kinds. It costs next to
// nothing if there are none.
func Remove(id cnistate.ID, kinds ...cnistate.RuleKind) error {
	if !slices.ContainsFunc(kinds, func(kind cnistate.RuleKind) bool { return cnistate.HasRuleEntry(id, kind) }) {
		return atomicfile.Sweep(cnistate.RuleDir)
	}
	return RemoveWhere(func(e cnistate.RuleEntry) bool { return e.IsOf(id) && slices.Contains(kinds, e.Kind) })
}

// RemoveWhere ends the entries that ends selects.
func RemoveWhere(ends func(cnistate.RuleEntry) bool) error {
	if !smallfile.Exists(cnistate.RuleDir) {
		return nil
	}
	return locked(func(conn *nft.Conn) error {
		_, err := converge(conn, ends, Moved.DeleteStaleFlows)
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
	return locked(func(conn *nft.Conn) error {
		all, err := cnistate.RuleEntries()
		listed, linkErr := hasServiceLink()
		if err := errors.Join(err, linkErr); err != nil {
			return err
		}
		return forEachTable(conn, []cnistate.RuleEntry{entry}, settings{marks: marksOf(all), listed: listed}, nft.Shared.Holds)
	})
}

// Replay makes the tables match the entries, and reports whether they were wrong.
// It returns smallfile.ErrLocked rather than wait for a plugin, and leaves the slow work to onMoved.
func Replay(conn *nft.Conn, onMoved func(Moved)) (repaired bool, err error) {
	// Either no pod has needed a rule, or this process cannot see the entries.
	if !smallfile.Exists(cnistate.RuleDir) {
		return false, nil
	}
	unlock, err := smallfile.TryLock(cnistate.RuleLock)
	if err != nil {
		return false, err
	}
	defer unlock()
	return converge(conn, nil, func(m Moved) error { onMoved(m); return nil })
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
