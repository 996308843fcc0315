package doctor

import (
	"fmt"
	"io"
	"strings"

	"twill/internal/status"
)

// A Report is a list of checks, or of a packet's steps.
type Report []status.Check

// shownFaults is how many faults of one check are printed.
const shownFaults = 8

// Healthy reports whether no check found a fault.
func (r Report) Healthy() bool {
	for _, result := range r {
		if len(result.Faults) > 0 {
			return false
		}
	}
	return true
}

// Print writes the report for people, in tab-separated columns.
func (r Report) Print(w io.Writer) {
	for _, result := range r {
		if len(result.Faults) == 0 {
			fmt.Fprintf(w, "ok\t%s\t%s\n", result.Check, result.Found)
		}
		for i, fault := range result.Faults {
			if i == shownFaults {
				fmt.Fprintf(w, "FAULT\t%s\tand %d more; --json lists them\n", result.Check, len(result.Faults)-i)
				break
			}
			fmt.Fprintf(w, "FAULT\t%s\t%s\n", result.Check, strings.ReplaceAll(fault, "\n", "; "))
		}
	}
}
