// Package suggest finds what a misspelt key or name was meant to be.
package suggest

import (
	"fmt"
	"slices"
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

// Hint returns a clause that names the known word which word resembles, or ""
// if it resembles none. Format writes the word, as in "--%s".
func Hint(word, format string, known []string) string {
	const shortestPart = 3
	word = strings.ToLower(word[:min(len(word), longestCompared)])
	similar := slices.DeleteFunc(slices.Clone(known), func(candidate string) bool {
		isPart := len(word) >= shortestPart && strings.Contains(candidate, word)
		return !isPart && levenshtein.ComputeDistance(word, candidate) > len(word)/4+1
	})
	if len(word) < 2 || len(similar) == 0 {
		return ""
	}
	return "; the nearest is " + fmt.Sprintf(format, Nearest(word, similar))
}
