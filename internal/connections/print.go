package connections

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
)

const header = "SOURCE\tDESTINATION\tSERVICE\tPORT\tVERDICT\tPOLICY\tRULE\tCOUNT"

// PrintTable writes a report's connections, without its notes.
func PrintTable(w io.Writer, r Report) error {
	if len(r.Connections) == 0 {
		_, err := fmt.Fprintln(w, "No connections.")
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, header)
	// Connections that differ only in their addresses, as between two dual-stack pods, share a row.
	var rows []string
	counts := map[string]uint64{}
	for i := range r.Connections {
		text := row(&r.Connections[i])
		if _, seen := counts[text]; !seen {
			rows = append(rows, text)
		}
		counts[text] += r.Connections[i].Count
	}
	for _, text := range rows {
		fmt.Fprintf(table, "%s\t%d\n", text, counts[text])
	}
	return table.Flush()
}

// PrintRow writes one connection, as a watch does.
func PrintRow(w io.Writer, c Connection) error {
	cells := strings.Split(row(&c), "\t")
	_, err := fmt.Fprintf(w, "%s  %-7s  %s -> %s  %s  service: %s  policy: %s  rule: %s  count: %d\n",
		c.Last.Local().Format("15:04:05"), cells[4], cells[0], cells[1], cells[3], cells[2], cells[5], cells[6], c.Count)
	return err
}

// row has every cell but the count.
func row(c *Connection) string {
	verdict, policies := string(c.Verdict), strings.Join(c.Policies, ",")
	if c.Verdict != Allowed {
		verdict, policies = strings.ToUpper(verdict), cmp.Or(policies, c.Reason)
	}
	cells := []string{withWorkload(c.Source), withWorkload(c.Destination), c.Service, c.PortName(), verdict, policies, strings.Join(c.Rules, ",")}
	for i, cell := range cells {
		cells[i] = cmp.Or(printable(cell), "-")
	}
	return strings.Join(cells, "\t")
}

func withWorkload(e End) string {
	if e.Workload == "" || strings.HasPrefix(e.Workload, "Pod/") {
		return e.String()
	}
	return fmt.Sprintf("%s (%s)", e, e.Workload)
}

// printable keeps text from a tenant, such as an owner's name, from acting on a terminal or a file.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, text)
}
