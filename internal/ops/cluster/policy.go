package cluster

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
)

type drops struct{ Ingress, Egress, Forged uint64 }

func (d drops) sum() uint64 { return d.Ingress + d.Egress + d.Forged }

type policyPod struct {
	Namespace, Name, Waiting string
	Ingress, Egress          []string
	Drops                    drops

	node string
}

// PolicyStatus is what `twill policy status --json` prints.
type PolicyStatus = Document[struct {
	Mode, State string
	Policies    int
	Pods        []policyPod
}]

// PrintPolicyStatus lists the pods of a namespace, or of all if it is empty.
// Those with the most denied packets come first.
func PrintPolicyStatus(w io.Writer, answers []Answer[PolicyStatus], namespace string, all bool) {
	const shownPods = 25
	var pods []policyPod
	modes := tally{}
	for _, answer := range answers {
		if answer.Answer == nil {
			continue
		}
		s := answer.Answer.Fields
		if s.State != "" {
			s.Mode += fmt.Sprintf(", %s, %d policies", s.State, s.Policies)
		}
		modes.add(s.Mode, answer.Node)
		for _, pod := range s.Pods {
			if pod.node = answer.Node; namespace == "" || pod.Namespace == namespace {
				pods = append(pods, pod)
			}
		}
	}
	fmt.Fprintf(w, "Nodes: %s\n", cmp.Or(modes.counts(), "none answers"))
	PrintFailures(w, answers, all)
	slices.SortStableFunc(pods, func(a, b policyPod) int { return cmp.Compare(b.Drops.sum(), a.Drops.sum()) })
	if len(pods) > 0 {
		fmt.Fprintln(w, "\nPOD\tNODE\tIN\tOUT\tFORGED\tINGRESS\tEGRESS")
	}
	for i, pod := range pods {
		if i == shownPods && !all {
			fmt.Fprintf(w, "and %d more; --all lists them\n", len(pods)-i)
			return
		}
		name := "(unknown)"
		if pod.Name != "" {
			name = pod.Namespace + "/" + pod.Name
		}
		isolation := cmp.Or(strings.Join(pod.Ingress, ","), "(open)") + "\t" + cmp.Or(strings.Join(pod.Egress, ","), "(open)")
		if pod.Waiting != "" {
			isolation = "(closed)\t(closed) " + pod.Waiting
		}
		fmt.Fprintf(w, "%s\t%s\t%d\t%d\t%d\t%s\n", name, pod.node, pod.Drops.Ingress, pod.Drops.Egress, pod.Drops.Forged, isolation)
	}
}
