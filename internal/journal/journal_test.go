package journal_test

import (
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"twill/internal/journal"
)

func newJournal() (*journal.Journal, *strings.Builder) {
	var log strings.Builder
	return journal.New(slog.New(slog.NewTextHandler(&log, nil))), &log
}

func TestAProblemIsLoggedWhenItComesChangesAndGoes(t *testing.T) {
	j, log := newJournal()
	for _, err := range []error{nil, errors.New("a"), errors.New("a"), errors.New("b\nforged"), nil, nil} {
		j.Report("store", err)
	}
	if lines := strings.Count(log.String(), "\n"); lines != 3 || j.Raised() != 2 || len(j.Problems()) != 0 {
		t.Errorf("raised %d, open %v, logged:\n%s", j.Raised(), j.Problems(), log)
	}
}

func TestManyRepairsOfOneKindAreOneLine(t *testing.T) {
	j, log := newJournal()
	for _, name := range []string{"a", "b", "c"} {
		j.Repaired("route", name, "missing")
	}
	j.Flush()
	j.Flush()
	latest, totals := j.Repairs()
	if strings.Count(log.String(), "\n") != 1 || len(latest) != 1 || latest[0].Count != 3 || totals["route"] != 3 {
		t.Errorf("latest %v, totals %v, logged:\n%s", latest, totals, log)
	}
}

func TestAFightIsReportedOnceAndSlowsDown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, log := newJournal()
		repairs := 0
		for end := time.Now().Add(10 * time.Minute); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
			if j.MayRepair("route", "a") {
				j.Repaired("route", "a", "missing")
				repairs++
			}
			j.Flush()
		}
		if said := strings.Count(log.String(), "keeps changing"); said != 1 || repairs < 20 || repairs > 40 {
			t.Errorf("said so %d times, and repaired %d times", said, repairs)
		}
		if !j.MayRepair("route", "b") {
			t.Error("the fight over one route holds up another")
		}
		time.Sleep(time.Minute)
		if j.Flush(); len(j.Problems()) != 0 {
			t.Errorf("the fight is over, but there is still %v", j.Problems())
		}
	})
}

func TestAProblemWhoseMessageKeepsChangingStaysOneProblem(t *testing.T) {
	var log strings.Builder
	j := journal.New(slog.New(slog.NewTextHandler(&log, nil)))
	j.Report("store", errors.New("no answer on port 0"))
	first := j.Problems()[0]
	for port := range 200 {
		j.Report("store", fmt.Errorf("no answer on port %d", port))
	}
	last := j.Problems()[0]
	if lines := strings.Count(log.String(), "\n"); lines > 6 || j.Raised() > 6 || !last.Same(first) || last.Message != "no answer on port 199" {
		t.Errorf("%d lines, %d raised, and the problem went from %+v to %+v", lines, j.Raised(), first, last)
	}
}
