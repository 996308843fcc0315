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

	"golang.org/x/time/rate"
)

// ErrWaiting marks an error that keeps the node unready for a moment, in the
// ordinary course of things. It is no problem, and is not logged.
var ErrWaiting = errors.New("waiting")

// An error may hold a port or a name that differs on every try. Past a few new
// messages, an open problem is logged and counted only this often.
const (
	freeRewordings = 5
	rewordInterval = time.Minute
)

// A Journal is safe for concurrent use.
type Journal struct {
	log  *slog.Logger
	news chan struct{}

	mu       sync.Mutex
	problems map[string]Problem
	// rewordings holds the open problems whose message has changed.
	rewordings map[string]*rate.Limiter
	raised     uint64
	repairs    repairLog
}

// A Problem is something wrong that twill cannot repair by itself, or not yet.
type Problem struct {
	// Subject is what the problem is about, such as "firewall" or "peer node-7 IPv4".
	Subject string    `json:"subject"`
	Message string    `json:"message"`
	Since   time.Time `json:"since"`
}

// Same reports whether two readings are of one problem, though its message may have changed.
func (p Problem) Same(other Problem) bool {
	return p.Subject == other.Subject && p.Since.Equal(other.Since)
}

// New returns an empty journal that logs to log.
func New(log *slog.Logger) *Journal {
	return &Journal{log: log, problems: map[string]Problem{}, rewordings: map[string]*rate.Limiter{}, repairs: newRepairLog(), news: make(chan struct{}, 1)}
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
		delete(j.rewordings, subject)
		j.log.Info("resolved", "subject", subject)
	case err != nil && err.Error() != known.Message:
		problem := Problem{Subject: subject, Message: err.Error(), Since: known.Since}
		if !open {
			problem.Since = time.Now()
		}
		j.problems[subject] = problem
		if open && !j.mayReword(subject) {
			return
		}
		j.raised++
		j.log.Warn("problem", "subject", subject, "error", problem.Message)
		select {
		case j.news <- struct{}{}:
		default:
		}
	}
}

func (j *Journal) mayReword(subject string) bool {
	if j.rewordings[subject] == nil {
		j.rewordings[subject] = rate.NewLimiter(rate.Every(rewordInterval), freeRewordings)
	}
	return j.rewordings[subject].Allow()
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
