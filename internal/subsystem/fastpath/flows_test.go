package fastpath

import (
	"encoding/binary"
	"testing"
)

func TestIdleFlowsMakeWayOnlyWhenAnotherFindsNoRoom(t *testing.T) {
	m := flowManager{programs: load(t), counts: new(counts)}
	size, idle := int(m.programs.Flows.MaxEntries()), bpfFlow{Admitted: uint64(uptime() - 2*sweepPeriod)}
	var admitted uint32
	admitAndSweep := func(count int) int {
		t.Helper()
		for range count {
			var key bpfFlowKey
			admitted++
			binary.BigEndian.PutUint32(key.Tuple.Src.Bytes[:], admitted)
			if err := m.insert(key, &idle); err != nil {
				t.Fatal(err)
			}
		}
		if err := m.sweep(0); err != nil {
			t.Fatal(err)
		}
		return m.flows
	}
	for _, step := range []struct{ admit, want int }{{size, size}, {0, size}, {1, 0}, {1, 1}} {
		if left := admitAndSweep(step.admit); left != step.want {
			t.Fatalf("after %d flows and a sweep the table holds %d, want %d", admitted, left, step.want)
		}
	}
}
