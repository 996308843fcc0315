package status

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"twill/internal/journal"
	"twill/internal/model"
)

// How many of each list fit on one screen.
const (
	shownProblems = 5
	shownPeers    = 10
	shownRepairs  = 3
)

// Print writes the status for people, in tab-separated columns: problems first
// and, unless all is set, on one screen however large the cluster.
func (s Status) Print(w io.Writer, all bool) {
	state := "ready"
	if s.Unready != "" {
		state = "NOT READY: " + s.Unready
	}
	fmt.Fprintf(w, "%s is %s\n", cmp.Or(s.Node, "This node"), state)

	// The node's own come first: there may be thousands about peers.
	problems := slices.Clone(s.Problems)
	slices.SortStableFunc(problems, func(a, b journal.Problem) int {
		return order(model.IsPeerSubject(a.Subject), model.IsPeerSubject(b.Subject))
	})
	section(w, "Problems", problems, shownProblems, all, func(p journal.Problem) string {
		return fmt.Sprintf("%s, for %s: %s", p.Subject, since(p.Since), p.Message)
	})
	if s.Backend == "" {
		return
	}
	s.printNode(w)
	listed := slices.DeleteFunc(slices.Clone(s.Rows), func(row Row) bool { return row.List == "" })
	for len(listed) > 0 {
		title := listed[0].List
		rows := slices.DeleteFunc(slices.Clone(listed), func(row Row) bool { return row.List != title })
		section(w, title, rows, shownPeers, all, func(row Row) string { return row.Text })
		listed = slices.DeleteFunc(listed, func(row Row) bool { return row.List == title })
	}
	section(w, "Peers: "+s.peerSummary(), s.Peers, shownPeers, all, func(p Peer) string {
		return fmt.Sprintf("%s\t%s\t%s\t%s", p.Name, orDash(p.Subnet.IsValid(), p.Subnet), orDash(p.Address.IsValid(), p.Address), p.State)
	})
	repairs := slices.Clone(s.Repairs)
	slices.Reverse(repairs)
	section(w, "Latest repairs", repairs, shownRepairs, all, func(r journal.Repair) string {
		line := fmt.Sprintf("%s ago\t%s %s: %s", since(r.Time), r.Kind, r.Object, r.Fault)
		if r.Count > 1 {
			line += fmt.Sprintf(" (and %d more)", r.Count-1)
		}
		return line
	})
}

func (s Status) printNode(w io.Writer) {
	fmt.Fprintf(w, "\nversion\t%s\n", s.Version)
	for _, own := range s.Subnets {
		fmt.Fprintf(w, "lease\t%s, %s\n", own.Range, own.Usage())
	}
	for _, u := range s.Underlay {
		public := ""
		if u.Public != u.Address {
			public = ", published as " + u.Public.String()
		}
		fmt.Fprintf(w, "interface\t%s %s, MTU %d%s\n", u.Interface, u.Address, u.MTU, public)
	}
	via := ""
	if len(s.Tunnels) > 0 {
		via = " on " + s.Tunnels[0].String()
	}
	fmt.Fprintf(w, "backend\t%s%s for %s, pod MTU %d\n", s.Backend, via, s.Networks, s.MTU)
	for _, row := range s.Rows {
		if row.List == "" {
			fmt.Fprintln(w, row.Text)
		}
	}
}

func (s Status) peerSummary() string {
	var parts []string
	for _, state := range []PeerState{Skipped, Pending, Programmed} {
		if count := s.PeerCounts[state]; count > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", count, state))
		}
	}
	return strings.Join(parts, ", ")
}

// section prints a title and the first rows of a list, unless it is empty.
func section[T any](w io.Writer, title string, rows []T, limit int, all bool, format func(T) string) {
	if len(rows) == 0 {
		return
	}
	fmt.Fprintf(w, "\n%s\n", title)
	for i, row := range rows {
		if i == limit && !all {
			fmt.Fprintf(w, "  and %d more; --all lists them\n", len(rows)-i)
			return
		}
		fmt.Fprintf(w, "  %s\n", strings.ReplaceAll(format(row), "\n", "; "))
	}
}

// order sorts false before true.
func order(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	default:
		return 1
	}
}

func since(t time.Time) time.Duration { return time.Since(t).Round(time.Second) }

func orDash(valid bool, value fmt.Stringer) string {
	if !valid {
		return "-"
	}
	return value.String()
}
