package connections

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
)

const header = "SOURCE\tDESTINATION\tSERVICE\tPORT\tVERDICT\tPOLICY\tCOUNT"

// PrintTable writes a report's connections, without its notes.
func PrintTable(w io.Writer, r Report) error {
	if len(r.Connections) == 0 {
		_, err := fmt.Fprintln(w, "No connections.")
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, header)
	for i := range r.Connections {
		fmt.Fprintln(table, row(&r.Connections[i]))
	}
	return table.Flush()
}

// PrintRow writes one connection, as a watch does.
func PrintRow(w io.Writer, c Connection) error {
	cells := strings.Split(row(&c), "\t")
	_, err := fmt.Fprintf(w, "%s  %-7s  %s -> %s  %s  service: %s  policy: %s  count: %s\n",
		c.Last.Local().Format("15:04:05"), cells[4], cells[0], cells[1], cells[3], cells[2], cells[5], cells[6])
	return err
}

func row(c *Connection) string {
	verdict, policies := string(c.Verdict), strings.Join(c.Policies, ",")
	if c.Verdict != Allowed {
		verdict, policies = strings.ToUpper(verdict), cmp.Or(policies, c.Reason)
	}
	cells := []string{withWorkload(c.Source), withWorkload(c.Destination), c.Service, c.PortName(), verdict, policies, fmt.Sprint(c.Count)}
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
