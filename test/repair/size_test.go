package repair_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"twill/internal/lab"
)

// size is what a leak would make grow.
type size map[string]int

func measure(t *testing.T, n *lab.Node) size {
	t.Helper()
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", n.Agent.Pid()))
	descriptors, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", n.Agent.Pid()))
	metrics, _ := n.Get(lab.HealthURL + "/metrics")
	number := func(text, name string) int {
		match := regexp.MustCompile(`(?m)^` + name + `\s+(\S+)`).FindStringSubmatch(text)
		if match == nil {
			t.Fatalf("no %s in:\n%s", name, text)
		}
		value, _ := strconv.ParseFloat(match[1], 64)
		return int(value)
	}
	// Go returns free pages at its leisure. Those that it still holds swing by a fifth of the whole.
	free := (number(metrics, "go_memstats_heap_idle_bytes") - number(metrics, "go_memstats_heap_released_bytes")) >> 10
	return size{
		"KiB of memory in use": number(string(status), "RssAnon:") - free, "KiB of heap": number(metrics, "go_memstats_next_gc_bytes") >> 10,
		"goroutines": number(metrics, "go_goroutines"), "descriptors": len(descriptors),
	}
}

// growths compares the second and the last quarter of the rounds, each at its
// lowest. A leak raises that, and what a repair has in hand at one instant does not.
func growths(sizes []size) (grown []string) {
	quarters := slices.Collect(slices.Chunk(sizes, len(sizes)/4))
	var report []string
	for name := range sizes[0] {
		lowest := func(part []size) int {
			return slices.MinFunc(part, func(a, b size) int { return a[name] - b[name] })[name]
		}
		early, late := lowest(quarters[1]), lowest(quarters[3])
		if report = append(report, fmt.Sprintf("%s: %d, then %d", name, early, late)); late > early+early/10+2 {
			grown = append(grown, fmt.Sprintf("%s grew from %d to %d", name, early, late))
		}
	}
	fmt.Println("over", len(sizes), "rounds:", strings.Join(report, "; "))
	return grown
}
