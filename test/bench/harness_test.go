package bench

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"twill/internal/lab"
)

func TestMain(m *testing.M) {
	lab.Enter()
	status := m.Run()
	PrintTable(os.Stdout, lab.HasFlannel())
	os.Exit(status)
}

func eightAtATime(b *testing.B, count int, do func(i int) error) {
	var group errgroup.Group
	group.SetLimit(8)
	for i := range count {
		group.Go(func() error { return do(i) })
	}
	stopOn(b, group.Wait())
}

func stopOn(b *testing.B, err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func TestSubjectsTakeTurnsAndAreJudgedByTheirMedians(t *testing.T) {
	t.Cleanup(func() { table = nil })
	var order string
	replay := func(name string, values ...float64) Subject {
		return Subject{name, func() Sample {
			order += name[:1]
			sample := Sample{"ADD": values[0]}
			values = values[1:]
			return sample
		}}
	}
	results := Compare(t, 3, replay(Twill, 5, 900, 4), replay(Host, 20, 10, 30))
	if order != "thhtth" {
		t.Errorf("they ran in the order %s", order)
	}
	results.Report("ADD", "ms", TimesLess(4, Host), AtMost(0.2, Host), AtLeast(2, Twill).For(Host), Under(4), AtLeast(1, Flannel))

	var out strings.Builder
	PrintTable(&out, false)
	got := strings.Join(strings.Fields(out.String()), " ")
	for _, want := range []string{
		"ADD (ms) twill 5, host network 20",
		"4× better than host network 4.00× met",
		"at most 0.2× host network 0.25× MISSED",
		"host network: at least 2× twill 4.00× met",
		"under 4 MISSED",
		"at least 1× Flannel not measured",
		"2 met, 2 missed, 1 not measured",
		"PEER_DIR",
	} {
		if !strings.Contains(got, want) {
			t.Errorf("no %q in:\n%s", want, &out)
		}
	}
}
