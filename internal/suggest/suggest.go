// Package suggest finds what a misspelt key or name was meant to be.
package suggest

import (
	"strings"

	"github.com/agnivade/levenshtein"
)

// longestCompared bounds the work spent on a word that no known one resembles.
const longestCompared = 64

// Nearest returns the known word that takes the fewest edits to reach from
// word, ignoring letter case. Ties go to the earlier one.
func Nearest(word string, known []string) string {
	word = strings.ToLower(word[:min(len(word), longestCompared)])
	nearest, fewest := "", 0
	for _, candidate := range known {
		edits := levenshtein.ComputeDistance(word, strings.ToLower(candidate))
		if nearest == "" || edits < fewest {
			nearest, fewest = candidate, edits
		}
	}
	return nearest
}
