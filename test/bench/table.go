package bench

import (
	"fmt"
	"io"
	"math"
	"strings"
	"text/tabwriter"
)

type row struct {
	benchmark, figure, medians, target, ratio string
	verdict                                   verdict
}

// table gathers the whole run. Benchmarks run one at a time.
var table []row

// Report adds a figure to the run's table, with each subject's median and a
// line for each target.
func (r *Results) Report(figure, unit string, targets ...Target) {
	r.tb.Helper()
	var medians []string
	for _, subject := range r.subjects {
		if median, measured := r.Median(subject, figure); measured {
			medians = append(medians, subject+" "+threeDigits(median))
		}
	}
	if medians == nil {
		r.tb.Fatalf("no subject measured %q", figure)
	}
	line := row{
		benchmark: strings.TrimPrefix(r.tb.Name(), "Benchmark"),
		figure:    figure + " (" + unit + ")",
		medians:   strings.Join(medians, ", "),
	}
	if len(targets) == 0 {
		table = append(table, line)
	}
	for _, target := range targets {
		line.target = target.wording
		line.verdict, line.ratio = target.judge(r, figure)
		table = append(table, line)
		line = row{benchmark: line.benchmark}
	}
}

func threeDigits(value float64) string {
	if math.Abs(value) >= 100 {
		return fmt.Sprintf("%.0f", value)
	}
	return fmt.Sprintf("%.3g", value)
}

// PrintTable prints all that was reported, if anything was.
func PrintTable(out io.Writer, hasFlannel bool) {
	if len(table) == 0 {
		return
	}
	columns := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	counts, benchmark := map[verdict]int{}, ""
	for _, line := range table {
		if line.benchmark != benchmark {
			benchmark = line.benchmark
			fmt.Fprintf(columns, "\n%s\n", benchmark)
		}
		fmt.Fprintf(columns, "  %s\t%s\t%s\t%s\t%s\n", line.figure, line.medians, line.target, line.ratio, line.verdict)
		counts[line.verdict]++
	}
	_ = columns.Flush()
	fmt.Fprintf(out, "\nTargets: %d met, %d missed, %d not measured.\n", counts[met], counts[missed], counts[notMeasured])
	if !hasFlannel {
		fmt.Fprintln(out, "Flannel was not measured: PEER_DIR does not name a directory with its binaries.")
	}
}
