package cluster

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strings"
)

// StatusArgs leaves out the peers, which would grow with the square of the cluster.
var StatusArgs = []string{"status", "--json", "--no-peers"}

// A Document is a node's JSON: Fields has what is read here, and the rest is passed on whole.
type Document[T any] struct {
	Fields T
	whole  json.RawMessage
}

// UnmarshalJSON implements json.Unmarshaler.
func (d *Document[T]) UnmarshalJSON(encoded []byte) error {
	d.whole = append(d.whole, encoded...)
	return json.Unmarshal(encoded, &d.Fields)
}

// MarshalJSON implements json.Marshaler.
func (d *Document[T]) MarshalJSON() ([]byte, error) { return d.whole, nil }

// Status is what `twill status --json` prints.
type Status = Document[struct {
	Version, Unready, Backend string
	MTU                       int
	Problems                  []struct{ Subject, Message string }
	Subnets                   []struct{ Used int }
	Policy                    struct{ Mode string }
	FastPath                  struct{ On bool }
}]

// PrintStatus writes a summary for people, which unless all is set fits one
// screen however large the cluster.
func PrintStatus(w io.Writer, answers []Answer[Status], all bool) {
	var ready, unready, pods int
	notReady, own, aboutPeers := tally{}, tally{}, tally{}
	versions, backends, policy, fastPath := tally{}, tally{}, tally{}, tally{}
	for _, answer := range answers {
		if answer.Answer == nil {
			continue
		}
		node, s := answer.Node, answer.Answer.Fields
		if s.Unready == "" {
			ready++
		} else {
			unready++
			notReady.add(s.Unready, node)
		}
		for _, problem := range s.Problems {
			if strings.HasPrefix(problem.Subject, "peer ") {
				aboutPeers.add(problem.Subject+": "+problem.Message, node)
			} else if !strings.Contains(s.Unready, problem.Message) {
				own.add(problem.Subject+": "+problem.Message, node)
			}
		}
		if len(s.Subnets) > 0 {
			pods += s.Subnets[0].Used
			backends.add(fmt.Sprintf("%s with pod MTU %d", s.Backend, s.MTU), node)
		}
		versions.add(s.Version, node)
		policy.add(s.Policy.Mode, node)
		fastPath.add(map[bool]string{true: "on", false: "off"}[s.FastPath.On], node)
	}
	fmt.Fprintf(w, "Nodes: %d ready, %d not ready, %d with no answer\n", ready, unready, len(answers)-ready-unready)
	PrintFailures(w, answers, all)
	notReady.print(w, "Not ready", all)
	own.print(w, "Problems", all)
	aboutPeers.print(w, "Problems with peers, and the nodes that see them", all)
	if ready+unready > 0 {
		fmt.Fprintf(w, "\nversion\t%s\nbackend\t%s\npolicy\t%s\nfast path\t%s\npods\t%d\n",
			versions.counts(), cmp.Or(backends.counts(), "-"), policy.counts(), fastPath.counts(), pods)
	}
}
