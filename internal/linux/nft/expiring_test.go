package nft

import (
	"slices"
	"testing"
	"time"

	"twill/internal/lab/vm"
)

func TestEdits(t *testing.T) {
	t.Parallel()
	tryEdits(t)
}

// This kernel cannot change an element's timeout in place.
func TestEditsOnLinux61(t *testing.T) {
	t.Parallel()
	if !vm.Rerun(t, vm.Linux61) {
		tryEdits(t)
	}
}

func tryEdits(t *testing.T) {
	r := newRig(t)
	key := func(n int) Element { return Key(Number(7), host(n)) }
	r.write(testID, Ruleset{Sets: map[string]Set{"s": {
		Key: Concat(Constant(0), source), Expires: true,
		Source: slices.Values([]Element{key(1).Expiring(time.Hour), key(2).Expiring(time.Hour), key(3).Expiring(0)}),
	}}})
	time.Sleep(20 * time.Millisecond) // For the third to expire.
	longer := func(n int) Element { return key(n).Expiring(3 * time.Hour).Commented("longer") }
	err := r.Edit(testID, Edit{
		Remove:  map[string][]Element{"s": {key(2), key(2), key(9)}},
		Replace: map[string][]Element{"s": {longer(1), longer(3), longer(4)}},
		Add:     map[string][]Element{"s": {longer(5)}},
	})
	if err != nil {
		t.Fatal(err)
	}
	listed, err := r.List(testID, "s")
	var hosts []byte
	for _, element := range listed {
		if hosts = append(hosts, element.Key[7]); element.Left < 2*time.Hour || element.Comment != "longer" {
			t.Errorf("got %+v", element)
		}
	}
	if slices.Sort(hosts); err != nil || !slices.Equal(hosts, []byte{1, 3, 4, 5}) {
		t.Errorf("the set has the hosts %v, %v", hosts, err)
	}
}
