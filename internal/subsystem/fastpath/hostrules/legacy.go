package hostrules

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/linux/xtables"
)

// legacyPeriod is how often legacy tables are read while their sizes stay the same.
const legacyPeriod = 10 * time.Second

func (r *Reader) readLegacy() error {
	all, err := xtables.LegacyTables()
	if err != nil {
		return err
	}
	shapes := fmt.Sprint(all)
	for _, t := range all {
		if !t.HasRules() {
			// A new policy for a chain leaves the size as it was. After a failure the shapes differ too.
			policies, _ := t.Entries()
			shapes += fmt.Sprint(policies)
		}
	}
	if shapes == r.legacyShapes && time.Since(r.legacyRead) < legacyPeriod {
		return nil
	}
	var found Findings
	for _, t := range all {
		if t.HasRules() {
			found.Unannounced = cmp.Or(found.Unannounced, fmt.Sprintf("%s has rules, and sends no events", t.Flavor))
		}
		if !t.HasRules() || t.Name == "nat" {
			continue
		}
		entries, err := t.Entries()
		if errors.Is(err, unix.EAGAIN) { // It has just been replaced, so the next call reads it.
			r.legacyShapes = ""
			return nil
		} else if err != nil {
			return err
		}
		if err := searchLegacy(t, entries, r.ports, &found); err != nil {
			return err
		}
	}
	r.legacyShapes, r.legacyRead, r.legacy = shapes, time.Now(), found
	return nil
}

var hookChains = [...]string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

func searchLegacy(t xtables.LegacyTable, entries []xtables.Entry, ports []uint16, found *Findings) error {
	// A jump names an offset, so the chains' names come first.
	names := map[int]string{}
	for hook, offset := range t.Hooks() {
		names[offset] = hookChains[hook]
	}
	for i, e := range entries[:max(0, len(entries)-1)] {
		if e.Target.Name == "ERROR" {
			names[entries[i+1].Offset] = cString(e.Target.Data)
		}
	}
	chains, current := map[string][]rule{}, ""
	for _, e := range entries {
		if current = cmp.Or(names[e.Offset], current); e.Target.Name != "ERROR" {
			chains[current] = append(chains[current], legacyRule(e, names))
		}
	}
	s := search{ports: ports, visited: map[visit]bool{}, table: table{
		name:  fmt.Sprintf("the %s table of %s", t.Name, t.Flavor),
		rules: func(chain string) ([]rule, error) { return chains[chain], nil },
	}}
	for hook := range t.Hooks() {
		if err := s.follow(hookChains[hook], scope{}, isLocalHook(uint32(hook))); err != nil {
			return err
		}
	}
	found.merge(s.found)
	return nil
}

func legacyRule(e xtables.Entry, chains map[int]string) rule {
	r := rule{scope: scope{protocol: e.Protocol}, conditional: e.Conditional}
	for _, match := range e.Matches {
		r.addMatch(match.Name, match.Revision, match.Data)
	}
	if e.Target.Name != "" || len(e.Target.Data) < 4 {
		r.addTarget(e.Target.Name, e.Target.Data)
		return r
	}
	const verdictQueue, verdictReturn = -4, -5
	switch verdict := int(int32(binary.NativeEndian.Uint32(e.Target.Data))); {
	case verdict == verdictQueue:
		r.addTarget("QUEUE", nil)
	case verdict < 0:
		r.final, r.acts = true, verdict != verdictReturn || r.limited
	case chains[verdict] != "": // Otherwise it goes on to the next rule.
		r.jumps = []string{chains[verdict]}
	}
	return r
}
