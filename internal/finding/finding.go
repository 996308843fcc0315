// Package finding is what `twill doctor` finds, on one node or on many. It
// builds on any system.
package finding

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// A Check is how one of doctor's checks, or one step of a packet, went.
type Check struct {
	// Node is set where a report covers several.
	Node  string `json:"node,omitempty"`
	Check string `json:"check"`
	// Found says what was seen, where there is no fault.
	Found string `json:"found,omitempty"`
	// Faults each give a cause and its remedy.
	Faults []string `json:"faults,omitempty"`
	// Unknown says what the check could not tell.
	Unknown string `json:"unknown,omitempty"`
	// Peers lists, for each fault that pings found, all the peers that have it.
	Peers [][]string `json:"peers,omitempty"`
}

// Passed reports whether the check is sure that there is no fault.
func (c Check) Passed() bool { return len(c.Faults) == 0 && c.Unknown == "" }

// A Report is a list of checks, or of a packet's steps.
type Report []Check

// ErrFault makes a command's exit status say that its report has a fault.
var ErrFault = errors.New("the doctor found a fault")

// Err returns ErrFault if a check found one.
func (r Report) Err() error {
	if slices.ContainsFunc(r, func(c Check) bool { return len(c.Faults) > 0 }) {
		return ErrFault
	}
	return nil
}

// Print writes a report for people, in tab-separated columns.
func Print(w io.Writer, r Report) {
	const shownFaults = 8
	hasNodes := slices.ContainsFunc(r, func(c Check) bool { return c.Node != "" })
	for _, c := range r {
		name := c.Check
		if hasNodes {
			name = c.Node + "\t" + name
		}
		line := func(outcome, text string) {
			fmt.Fprintf(w, "%s\t%s\t%s\n", outcome, name, strings.ReplaceAll(text, "\n", "; "))
		}
		if c.Passed() {
			line("ok", c.Found)
		}
		for _, fault := range c.Faults[:min(len(c.Faults), shownFaults)] {
			line("FAULT", fault)
		}
		if len(c.Faults) > shownFaults {
			line("FAULT", fmt.Sprintf("and %d more; --json lists them", len(c.Faults)-shownFaults))
		}
		if c.Unknown != "" {
			line("unknown", c.Unknown)
		}
	}
}

// Some lists the first few names, and counts the rest.
func Some(names []string) string {
	const shown = 5
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
