package podrules

import (
	"fmt"
	"slices"
	"strings"

	"twill/internal/atomicfile"
	"twill/internal/cnistate"
	"twill/internal/linux/nft"
)

// converge makes the tables match the entries, less those that end. Their files
// go last, so that a killed call can be repeated. It reports whether the tables
// were wrong in more than having those. It calls onMoved if flows may now lead the wrong way.
func converge(conn *nft.Conn, ends func(cnistate.RuleEntry) bool, onMoved func(Moved) error) (repaired bool, err error) {
	kept, ended, err := partition(ends)
	if err != nil {
		return false, err
	}
	s, err := readSettings(kept)
	if err != nil {
		return false, err
	}
	var restored []cnistate.RuleEntry
	for i, want := range plan(kept, s) {
		table := conn.Shared(Tables[i])
		if slices.ContainsFunc(kept, cnistate.RuleEntry.Damaged) {
			if len(want.Chains) == 0 {
				continue
			}
			table = table.Sparing(unaccounted(kept, ended))
		}
		difference, err := table.Replace(want)
		if err != nil {
			return false, fmt.Errorf("write nftables table %s: %w", Tables[i], err)
		}
		if difference.Lacked {
			restored = kept
		}
		repaired = repaired || difference.Lacked || difference.Extra && len(ended) == 0
	}
	if len(restored)+len(ended) > 0 {
		if err := onMoved(Moved{restored, ended}); err != nil {
			return repaired, err
		}
	}
	for _, entry := range ended {
		if err := entry.Remove(); err != nil {
			return repaired, err
		}
	}
	return repaired, atomicfile.Sweep(cnistate.RuleDir)
}

// unaccounted selects what a damaged entry may have asked for, which must stay:
// all but the host ports of the entries that can be read, or that end.
func unaccounted(kept, ended []cnistate.RuleEntry) func(chain string) bool {
	var accounted []string
	for _, e := range append(slices.DeleteFunc(slices.Clone(kept), cnistate.RuleEntry.Damaged), ended...) {
		if e.Kind == cnistate.HostPortRules {
			accounted = append(accounted, portChainPrefix(e))
		}
	}
	return func(chain string) bool {
		return !slices.ContainsFunc(accounted, func(prefix string) bool { return strings.HasPrefix(chain, prefix) })
	}
}

// partition reads the entries. Those end that ends selects, or whose links are gone.
func partition(ends func(cnistate.RuleEntry) bool) (kept, ended []cnistate.RuleEntry, err error) {
	entries, err := cnistate.RuleEntries()
	if err != nil {
		return nil, nil, err
	}
	links, err := openLinkProbe()
	if err != nil {
		return nil, nil, err
	}
	defer links.close()
	for _, entry := range entries {
		if ends != nil && ends(entry) || links.gone(entry.HostLink) {
			ended = append(ended, entry)
		} else {
			kept = append(kept, entry)
		}
	}
	return kept, ended, nil
}
