// Package bench holds the benchmarks behind `make bench`, one area a file, and
// their harness. Machines are noisy, so a figure counts only beside its rivals
// from the same run: subjects take turns, and each gets the median of its rounds.
//
//	func BenchmarkPods(b *testing.B) {
//		results := Compare(b, 9,
//			Subject{Twill, func() Sample { return Sample{"ADD": Millis(add)} }},
//			Subject{Flannel, ...})
//		results.Report("ADD", "ms", TimesLess(4, Flannel))
//	}
package bench

import (
	"slices"
	"testing"
	"time"
)

// The usual names of subjects.
const (
	Twill   = "twill"
	Flannel = "Flannel"
	Host    = "host network"
)

// A Sample holds one round's figures, by name.
type Sample map[string]float64

// A Subject is one of the things compared.
type Subject struct {
	Name string
	// Round measures it once.
	Round func() Sample
}

// Results holds every round of a comparison.
type Results struct {
	tb       testing.TB
	subjects []string
	rounds   map[series][]float64
}

type series struct{ subject, figure string }

// Compare measures each subject once a round. Add Flannel only if
// lab.HasFlannel.
func Compare(tb testing.TB, rounds int, subjects ...Subject) *Results {
	r := &Results{tb: tb, rounds: map[series][]float64{}}
	for _, subject := range subjects {
		r.subjects = append(r.subjects, subject.Name)
	}
	for round := range rounds {
		for turn := range subjects {
			// Each round starts one later, so that none always goes first.
			subject := subjects[(round+turn)%len(subjects)]
			for figure, value := range subject.Round() {
				key := series{subject.Name, figure}
				r.rounds[key] = append(r.rounds[key], value)
			}
		}
	}
	return r
}

// Median returns a subject's figure, if it was measured.
func (r *Results) Median(subject, figure string) (float64, bool) {
	values := r.rounds[series{subject, figure}]
	return Median(values), len(values) > 0
}

// Median returns the median of values, or 0 if there are none.
func Median(values []float64) float64 {
	if len(values) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Millis returns how many milliseconds f takes.
func Millis(f func()) float64 {
	start := time.Now()
	f()
	return time.Since(start).Seconds() * 1000
}
