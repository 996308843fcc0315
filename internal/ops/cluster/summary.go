package cluster

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"twill/internal/finding"
)

// shownRows is how many rows of each list fit on one screen.
const shownRows = 5

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// A tally holds the nodes that said each thing, so that thousands share a line.
type tally map[string][]string

func (t tally) add(what, node string) {
	if nodes := t[what]; len(nodes) == 0 || nodes[len(nodes)-1] != node {
		t[what] = append(nodes, node)
	}
}

// commonest returns what was said, with what most nodes said first.
func (t tally) commonest() []string {
	return slices.SortedStableFunc(slices.Values(sortedKeys(t)), func(a, b string) int { return cmp.Compare(len(t[b]), len(t[a])) })
}

// counts puts a tally on one line.
func (t tally) counts() string {
	var parts []string
	for _, what := range t.commonest() {
		parts = append(parts, fmt.Sprintf("%s (%d)", what, len(t[what])))
	}
	return finding.Some(parts)
}

// print writes a tally as a list, unless it is empty.
func (t tally) print(w io.Writer, title string, all bool) {
	if len(t) > 0 {
		fmt.Fprintf(w, "\n%s\n", title)
	}
	for i, what := range t.commonest() {
		nodes := finding.Some(t[what])
		if all {
			nodes = strings.Join(t[what], ", ")
		} else if i == shownRows {
			fmt.Fprintf(w, "  and %d more; --all lists them\n", len(t)-i)
			return
		}
		fmt.Fprintf(w, "  %s: %s\n", nodes, strings.ReplaceAll(what, "\n", "; "))
	}
}

func failures[T any](answers []Answer[T]) tally {
	t := tally{}
	for _, answer := range answers {
		if answer.Answer == nil {
			t.add(answer.Error, answer.Node)
		}
	}
	return t
}

// PrintFailures lists the nodes that gave no answer, with the reasons.
func PrintFailures[T any](w io.Writer, answers []Answer[T], all bool) {
	failures(answers).print(w, "No answer", all)
}

// Incomplete returns an error if any node gave no answer.
func Incomplete[T any](answers []Answer[T]) error {
	silent := 0
	for _, nodes := range failures(answers) {
		silent += len(nodes)
	}
	if silent > 0 {
		return fmt.Errorf("%d of %d nodes gave no answer", silent, len(answers))
	}
	return nil
}
