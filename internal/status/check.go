package status

import (
	"fmt"

	"twill/internal/finding"
)

// A Check is how one of doctor's checks, or one step of a packet, went.
type Check = finding.Check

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

// Undecided returns a check that cannot tell, and says why.
func Undecided(check, format string, args ...any) Check {
	return Check{Check: check, Unknown: fmt.Sprintf(format, args...)}
}
