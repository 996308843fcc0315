// Package journal records what is wrong with the node and what was repaired.
// It logs each thing once, and keeps it for status, metrics and Events.
package journal

import (
	"cmp"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

// ErrWaiting marks an error that keeps the node unready for a moment, in the
// ordinary course of things. It is no problem, and is not logged.
var ErrWaiting = errors.New("waiting")

// A Journal is safe for concurrent use.
type Journal struct {
	log  *slog.Logger
	news chan struct{}

	mu       sync.Mutex
	problems map[string]Problem
	raised   uint64
	repairs  repairLog
}

// A Problem is something wrong that twill cannot mend by itself, or not yet.
type Problem struct {
	// Subject is what the problem is about, such as "firewall" or "peer node-7 IPv4".
	Subject string    `json:"subject"`
	Message string    `json:"message"`
	Since   time.Time `json:"since"`
}

// New returns an empty journal that logs to log.
func New(log *slog.Logger) *Journal {
	return &Journal{log: log, problems: map[string]Problem{}, repairs: newRepairLog(), news: make(chan struct{}, 1)}
}

// News gets a value when a problem has been raised since it was last read.
func (j *Journal) News() <-chan struct{} { return j.news }

// Report sets what is wrong with a subject; nil means nothing. Only a change
// is logged, so callers report on every pass.
func (j *Journal) Report(subject string, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.report(subject, err)
}

func (j *Journal) report(subject string, err error) {
	if errors.Is(err, ErrWaiting) {
		err = nil
	}
	known, open := j.problems[subject]
	switch {
	case err == nil && open:
		delete(j.problems, subject)
		j.log.Info("resolved", "subject", subject)
	case err != nil && err.Error() != known.Message:
		problem := Problem{Subject: subject, Message: err.Error(), Since: known.Since}
		if !open {
			problem.Since = time.Now()
		}
		j.problems[subject] = problem
		j.raised++
		j.log.Warn("problem", "subject", subject, "error", problem.Message)
		select {
		case j.news <- struct{}{}:
		default:
		}
	}
}

// Has reports whether a subject has an open problem.
func (j *Journal) Has(subject string) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	_, open := j.problems[subject]
	return open
}

// Problems returns the open problems, sorted by subject.
func (j *Journal) Problems() []Problem {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.SortedFunc(maps.Values(j.problems), func(a, b Problem) int { return cmp.Compare(a.Subject, b.Subject) })
}

// Raised counts the problems reported so far.
func (j *Journal) Raised() uint64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.raised
}
