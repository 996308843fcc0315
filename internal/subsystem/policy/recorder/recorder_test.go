package recorder

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"twill/internal/connections"
	"twill/internal/subsystem/policy"
)

func denial(source byte, port uint16, fromPod bool) record {
	r := record{verdict: connections.Denied}
	if r.Source, r.Port = netip.AddrFrom4([4]byte{10, 0, 0, source}), port; fromPod {
		r.sourcePod = &policy.Pod{}
	}
	return r
}

func TestAFullTableKeepsOthersRecordsAndSaysSo(t *testing.T) {
	table := newTable(8, 3)
	table.lifetime = time.Hour
	expect := func(rows int, note string) {
		t.Helper()
		if records, notes := table.list(); len(records) != rows || strings.Join(notes, "; ") != note {
			t.Errorf("%d records and the notes %q; want %d and %q", len(records), notes, rows, note)
		}
	}
	table.add(denial(1, 1, true))
	for port := range uint16(100) {
		table.add(denial(2, port, true))
	}
	const scanned = "the table is full for 10.0.0.2, so some of its connections are missing"
	expect(4, scanned)
	if table.add(denial(1, 1, true)) || table.add(denial(2, 99, true)) {
		t.Error("the quiet pod's record, or the scanner's latest, was pushed out")
	}

	for _, r := range table.records {
		r.last = r.last.Add(-2 * time.Hour)
	}
	clear(table.overflowed)
	table.expire()
	expect(0, "")

	// Forged sources get half of the table.
	for source := range byte(100) {
		table.add(denial(source+10, 1, false))
	}
	expect(4, "the table is full, so some connections are missing")
	if !table.add(denial(1, 1, true)) {
		t.Error("a pod has no room")
	}
}

func TestSelectors(t *testing.T) {
	pods := map[string]*policy.Pod{}
	add := func(workload string, labels ...string) *policy.Pod {
		pod := &policy.Pod{PodID: policy.PodID{Name: fmt.Sprint(len(pods))}, Workload: workload}
		for _, label := range labels {
			key, value, _ := strings.Cut(label, "=")
			pod.Labels = append(pod.Labels, policy.Label{Key: key, Value: value})
		}
		pods[pod.Name] = pod
		return pod
	}
	add("StatefulSet/db", "app=db", "role=replica", "team=a")
	add("Deployment/twin", "app=same")
	for pod, want := range map[*policy.Pod]string{
		add("StatefulSet/db", "app=db", "role=primary", "team=a"):                "{map[app:db] false}",
		add("Deployment/web", "app=shop", "team=a", "tier=web", "version=1"):     "{map[app:shop tier:web] false}",
		add("Deployment/api", "app=shop", "pod-template-hash=x", "tier=api"):     "{map[app:shop tier:api] false}",
		add("Deployment/other", "app=same", "pod-template-hash=y"):               "{map[app:same] true}",
		add("Job/once", "batch.kubernetes.io/controller-uid=1", "job-name=once"): "{map[] true}",
	} {
		if got := fmt.Sprint(findSelector(pod, pods)); got != want {
			t.Errorf("%s: got %s, want %s", pod.Workload, got, want)
		}
	}
}
