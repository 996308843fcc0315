package doctor

import (
	"fmt"
	"io"
	"strings"
)

// A Report is a list of checks, or of a packet's steps.
type Report []Result

// A Result is how one check or step went.
type Result struct {
	Check string `json:"check"`
	// Found says what was seen, where there is no fault.
	Found string `json:"found,omitempty"`
	// Faults each give a cause and its cure.
	Faults []string `json:"faults,omitempty"`
	// Peers lists, for each fault that pings found, all the peers that have it.
	Peers [][]string `json:"peers,omitempty"`
}

// shownFaults is how many faults of one check are printed.
const shownFaults = 8

func result(check, found string, faults ...string) Result {
	if len(faults) > 0 {
		found = ""
	}
	return Result{Check: check, Found: found, Faults: faults}
}

func fault(check, format string, args ...any) Result {
	return result(check, "", fmt.Sprintf(format, args...))
}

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
