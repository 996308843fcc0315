package cluster_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"twill/internal/ops/cluster"
)

func TestFiveThousandNodesFitOneScreen(t *testing.T) {
	var answers []cluster.Answer[cluster.Status]
	for i := range 5000 {
		answer := cluster.Answer[cluster.Status]{Node: fmt.Sprint("node", i), Error: fmt.Sprint("failure ", i)}
		if i >= 100 {
			text := fmt.Sprintf(`{"version": "v%d", "unready": "reason %[1]d", "backend": "vxlan", "mtu": %[1]d, "subnets": [{"used": 2}], "problems": [
				{"subject": "store", "message": "away"}, {"subject": "firewall", "message": "rule %[1]d"}, {"subject": "peer node%[1]d", "message": "dead"}]}`, i)
			if err := json.Unmarshal([]byte(text), &answer.Answer); err != nil {
				t.Fatal(err)
			}
		}
		answers = append(answers, answer)
	}
	var screen, all strings.Builder
	cluster.PrintStatus(&screen, answers, false)
	cluster.PrintStatus(&all, answers, true)
	if text := screen.String(); strings.Count(text, "\n") > 40 || len(text) > 40*80 ||
		!strings.Contains(text, "0 ready, 4900 not ready, 100 with no answer") || !strings.Contains(text, "Problems\n  node100, node101, node102, node103, node104 and 4895 more: store: away") {
		t.Errorf("got:\n%s", text)
	}
	if listed := strings.Count(all.String(), ": dead"); listed != 4900 {
		t.Errorf("--all lists %d peers", listed)
	}
}
