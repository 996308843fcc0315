package status_test

import (
	"fmt"
	"strings"
	"testing"

	"twill/internal/journal"
	"twill/internal/status"
)

func TestFiveThousandNodesFitOneScreenWithProblemsFirst(t *testing.T) {
	s := status.Status{Node: "self", Backend: "vxlan", Repairs: make([]journal.Repair, 20)}
	for i := range 5000 {
		peer := status.Peer{Name: fmt.Sprintf("node%04d", i), State: status.Programmed}
		if i >= 4000 {
			peer.State = status.Skipped
			s.Problems = append(s.Problems, journal.Problem{Subject: "peer " + peer.Name, Message: "garbled"})
		}
		s.Peers = append(s.Peers, peer)
	}
	s.Problems = append(s.Problems, journal.Problem{Subject: "sysctls", Message: "off"})
	status.SortPeers(s.Peers)

	var screen, all strings.Builder
	s.Print(&screen, false)
	s.Print(&all, true)
	lines := strings.Split(screen.String(), "\n")
	if len(lines) > 40 || !strings.Contains(lines[3], "sysctls") || strings.Contains(screen.String(), "programmed") {
		t.Errorf("got:\n%s", &screen)
	}
	if listed := strings.Count(all.String(), "programmed"); listed != 4000 {
		t.Errorf("--all lists %d programmed peers", listed)
	}
}
