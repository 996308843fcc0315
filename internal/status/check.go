package status

import (
	"fmt"
	"strings"
)

// A Check is how one of doctor's checks, or one step of a packet, went.
type Check struct {
	Check string `json:"check"`
	// Found says what was seen, where there is no fault.
	Found string `json:"found,omitempty"`
	// Faults each give a cause and its remedy.
	Faults []string `json:"faults,omitempty"`
	// Peers lists, for each fault that pings found, all the peers that have it.
	Peers [][]string `json:"peers,omitempty"`
}

// Checked returns a check with the faults or, if there are none, with what was found.
func Checked(check, found string, faults ...string) Check {
	if len(faults) > 0 {
		found = ""
	}
	return Check{Check: check, Found: found, Faults: faults}
}

// Failed returns a check with one fault.
func Failed(check, format string, args ...any) Check {
	return Checked(check, "", fmt.Sprintf(format, args...))
}

// Some lists the first few names, and counts the rest.
func Some(names []string) string {
	const shown = 5
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}
