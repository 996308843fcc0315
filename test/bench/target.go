package bench

import "fmt"

// A Target is a bound on one of twill's figures.
type Target struct {
	subject string
	rival   string // empty for a bound in the figure's own unit
	bound   float64
	wording string
	// score is what the bound applies to, and meets says on which side.
	score func(own, rival float64) float64
	meets func(score, bound float64) bool
}

func ratio(own, rival float64) float64        { return own / rival }
func inverseRatio(own, rival float64) float64 { return rival / own }
func atLeast(score, bound float64) bool       { return score >= bound }
func atMost(score, bound float64) bool        { return score <= bound }

// AtLeast wants a rate of at least factor times the rival's.
func AtLeast(factor float64, rival string) Target {
	return Target{Twill, rival, factor, fmt.Sprintf("at least %g× %s", factor, rival), ratio, atLeast}
}

// AtMost wants a cost of at most factor times the rival's.
func AtMost(factor float64, rival string) Target {
	return Target{Twill, rival, factor, fmt.Sprintf("at most %g× %s", factor, rival), ratio, atMost}
}

// TimesLess wants a time or cost that is factor times smaller than the rival's.
func TimesLess(factor float64, rival string) Target {
	return Target{Twill, rival, factor, fmt.Sprintf("%g× better than %s", factor, rival), inverseRatio, atLeast}
}

// Under wants the figure itself to be at most limit.
func Under(limit float64) Target {
	return Target{Twill, "", limit, fmt.Sprintf("under %g", limit), func(own, _ float64) float64 { return own }, atMost}
}

// For applies the target to a subject whose name is not Twill.
func (t Target) For(subject string) Target {
	t.subject, t.wording = subject, subject+": "+t.wording
	return t
}

type verdict string

const (
	met         verdict = "met"
	missed      verdict = "MISSED"
	notMeasured verdict = "not measured"
)

// judge returns the verdict, and the ratio behind it if there is one.
func (t Target) judge(r *Results, figure string) (verdict, string) {
	own, hasOwn := r.Median(t.subject, figure)
	rival, hasRival := r.Median(t.rival, figure)
	if !hasOwn || t.rival != "" && !hasRival {
		return notMeasured, ""
	}
	score, shown := t.score(own, rival), ""
	if own == rival && t.rival != "" {
		score = 1 // Two zeros are equal too.
	}
	if t.rival != "" {
		shown = fmt.Sprintf("%.2f×", score)
	}
	if t.meets(score, t.bound) {
		return met, shown
	}
	return missed, shown
}
