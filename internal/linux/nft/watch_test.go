package nft

import (
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"twill/internal/journal"
)

func TestOnlyOthersChangesAreHeard(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	changes := make(chan Change, 10)
	r.Subscribe(Interest{Table: testID, Chains: []string{"base"}}, func(c Change) { changes <- c })
	r.watch()
	r.write(testID, large(2, 2))
	r.ns.Sh(`nft 'add table ip test; add chain ip test base; add table inet other; add chain inet other base'
		nft 'flush chain inet test policy-0; flush map inet test routes'
		nft add rule inet test base accept; nft flush chain inet test base; nft flush ruleset`)
	for _, want := range []Change{{Program: "nft"}, {Program: "nft", Removed: true}, {Program: "nft", Removed: true, Deleted: true}} {
		if got := receive(t, changes); got != want {
			t.Errorf("heard %#v, want %#v", got, want)
		}
	}
}

func TestRepairsBackOffButChangesDoNot(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.watch()
	table := r.write(testID, large(2, 2))
	want := r.list(testID)
	for repairs := uint64(0); ; repairs++ {
		r.ns.Sh("nft delete element inet test routes { 10.0.0.1 }")
		receive(t, r.wakeups)
		err := table.Commit()
		if errors.Is(err, journal.ErrBackingOff) {
			break
		}
		if _, totals := r.journal.Repairs(); err != nil || totals[repairKind] != repairs+1 || repairs > 30 || r.list(testID) != want {
			t.Fatalf("error %v after %v repairs:\n%s", err, totals, r.list(testID))
		}
	}
	table.Add("policy-0", Key(host(9)))
	r.commit(table)
}

func TestOverflowRewritesTheTable(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	table := r.write(testID, large(2, 2))
	want := r.list(testID)
	if err := r.events.SetReadBuffer(4096); err != nil {
		t.Fatal(err)
	}
	r.ns.Sh("nft -f - <<'END'\ntable inet noise {\ncounter refused {\n}\n%s}\nEND\nnft delete table inet test", large(100, 100))
	r.watch()
	receive(t, r.wakeups)
	r.commit(table)
	if got := r.list(testID); got != want {
		t.Errorf("after lost events, the table is:\n%s", got)
	}
}

func ruleEvent(table string) []byte {
	attributes, _ := netlink.MarshalAttributes([]netlink.Attribute{{Type: unix.NFTA_RULE_TABLE, Data: []byte(table + "\x00")}})
	header := make([]byte, unix.NLMSG_HDRLEN+4)
	binary.NativeEndian.PutUint32(header, uint32(len(header)+len(attributes)))
	binary.NativeEndian.PutUint16(header[4:], unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_NEWRULE)
	header[unix.NLMSG_HDRLEN] = byte(Inet)
	return slices.Concat(header, attributes)
}

func TestOtherTablesEventsAllocateNothing(t *testing.T) {
	var w watcher
	w.Subscribe(Interest{Table: testID}, func(Change) {})
	datagram := slices.Repeat(ruleEvent("kube-proxy"), 50)
	if allocations := testing.AllocsPerRun(100, func() { w.dispatch(datagram) }); allocations != 0 || w.subscribers[0].touched {
		t.Errorf("%v allocations, touched = %t", allocations, w.subscribers[0].touched)
	}
	if w.dispatch(ruleEvent(testID.Name)); !w.subscribers[0].touched {
		t.Error("an event of our table was skipped too")
	}
}

func TestCutShortEventsAreSkipped(t *testing.T) {
	t.Parallel()
	rapid.Check(t, func(t *rapid.T) {
		var w watcher
		w.Subscribe(Interest{Table: testID}, func(Change) {})
		whole := ruleEvent(testID.Name)
		if w.dispatch(whole[:rapid.IntRange(0, len(whole)-1).Draw(t, "length")]); w.subscribers[0].touched {
			t.Error("part of an event was taken for all of it")
		}
	})
}
