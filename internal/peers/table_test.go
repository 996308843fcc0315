package peers_test

import (
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"twill/backend/vxlan"
	"twill/internal/journal"
	"twill/internal/linux/kernel"
	"twill/internal/model"
	"twill/internal/peers"
	"twill/subnet"
)

// lease returns a lease whose subnet, address and MAC are picked by small numbers.
func lease(name string, age, net, address, mac int) *subnet.Lease {
	return &subnet.Lease{Name: name, Backend: "vxlan", Age: time.Unix(int64(age), 0), Endpoints: [2]subnet.Endpoint{{
		Subnet:   netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", net)),
		PublicIP: netip.MustParseAddr(fmt.Sprintf("192.0.2.%d", address)),
		Data:     fmt.Sprintf(`{"VNI":1,"VtepMAC":"02:00:00:00:00:%02x"}`, mac),
	}}}
}

// newTable returns the table of the node "self", which has the number 9 in everything.
func newTable(leases ...*subnet.Lease) (*peers.Table, *journal.Journal) {
	j := journal.New(slog.New(slog.DiscardHandler))
	table, own := peers.NewTable(j), lease("self", 9, 9, 9, 9)
	table.Replan(vxlan.New(subnet.ReadKeys("", nil)), model.Node{
		Networks: subnet.Networks{netip.MustParsePrefix("10.244.0.0/16")}, Subnets: own.Subnets(),
		Underlay: [2]model.Underlay{{Address: own.Endpoints[subnet.IPv4].PublicIP}},
	}, *own)
	for _, l := range leases {
		table.Record(subnet.Changes{l.Name: l})
	}
	return table, j
}

func TestWhoIsSkippedAndWhy(t *testing.T) {
	changed := func(change func(*subnet.Lease, *subnet.Endpoint)) *subnet.Lease {
		l := lease("b", 2, 2, 2, 2)
		change(l, &l.Endpoints[subnet.IPv4])
		return l
	}
	for want, loser := range map[string]*subnet.Lease{
		"b and a both claim the subnet 10.244.1.0/24":       lease("b", 0, 1, 2, 2),
		"b and a both claim the MAC address":                lease("b", 2, 2, 2, 1),
		"b and this node, self, both claim the subnet":      lease("b", 2, 9, 2, 2),
		"b and this node, self, both claim the MAC address": lease("b", 2, 2, 2, 9),
		"this node's own address":                           lease("b", 2, 2, 9, 2),
		"garbled":                                           changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.Defect = "garbled" }),
		"unreadable":                                        changed(func(l *subnet.Lease, _ *subnet.Endpoint) { l.Defect = "unreadable" }),
		"is not VXLAN's":                                    changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.Data = "{" }),
		"is not a device's MAC":                             changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.Data = `{"VtepMAC":"00:00:00:00:00:00"}` }),
		"it uses VNI 2":                                     changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.Data = strings.Replace(e.Data, "1", "2", 1) }),
		"lies outside the pod network":                      changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.Subnet = netip.MustParsePrefix("0.0.0.0/0") }),
		"covers the nodes' own addresses":                   changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.PublicIP = netip.MustParseAddr("10.244.2.7") }),
		"cannot be a node's IPv4 address":                   changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.PublicIP = netip.MustParseAddr("127.0.0.1") }),
		"publishes no IPv4 address":                         changed(func(_ *subnet.Lease, e *subnet.Endpoint) { e.PublicIP = netip.Addr{} }),
	} {
		table, j := newTable(lease("a", 1, 1, 1, 1), loser)
		accepted, _ := table.Settle()
		problems := j.Problems()
		if len(accepted) != 1 || accepted[model.PeerKey{Name: "a"}] == nil || len(problems) != 1 || !strings.Contains(problems[0].Message, want) {
			t.Errorf("want b skipped with %q; accepted %v, problems %v", want, accepted, problems)
		}
		table.Record(subnet.Changes{"b": nil})
		if table.Settle(); len(j.Problems()) != 0 {
			t.Errorf("b is gone, but there is still %v", j.Problems())
		}
	}
}

// entries follows a table's changes as the kernel does: by key, old ones first.
type entries struct {
	routes map[netip.Prefix]kernel.Route
	fdb    map[kernel.MAC]kernel.FDBEntry
}

func (e entries) follow(table *peers.Table) entries {
	if e.routes == nil {
		e = entries{map[netip.Prefix]kernel.Route{}, map[kernel.MAC]kernel.FDBEntry{}}
	}
	_, changes := table.Settle()
	for _, change := range changes {
		if change.Old != nil {
			delete(e.routes, change.Old.Plan.Routes[0].Dst)
			delete(e.fdb, change.Old.Plan.FDB[0].MAC)
		}
	}
	for _, change := range changes {
		if change.New != nil {
			e.routes[change.New.Plan.Routes[0].Dst] = change.New.Plan.Routes[0]
			e.fdb[change.New.Plan.FDB[0].MAC] = change.New.Plan.FDB[0]
		}
	}
	return e
}

func TestTheOutcomeDependsOnTheLeasesNotOnTheirHistory(t *testing.T) {
	few := rapid.IntRange(1, 3)
	rapid.Check(t, func(t *rapid.T) {
		table, j := newTable()
		var stepwise entries
		for range rapid.IntRange(1, 30).Draw(t, "steps") {
			name := rapid.SampledFrom([]string{"a", "b", "c", "d", "e"}).Draw(t, "name")
			next := lease(name, few.Draw(t, "age"), few.Draw(t, "subnet"), few.Draw(t, "address"), few.Draw(t, "mac"))
			next.Live = rapid.Bool().Draw(t, "live")
			if own := &next.Endpoints[subnet.IPv4].Subnet; few.Draw(t, "wider") == 1 {
				*own = netip.PrefixFrom(own.Addr(), 22).Masked()
			}
			if few.Draw(t, "leaves") == 1 {
				next = nil
			}
			table.Record(subnet.Changes{name: next})
			stepwise = stepwise.follow(table)
		}
		fresh, freshJournal := newTable(slices.Collect(maps.Values(table.Leases()))...)
		if atOnce := (entries{}).follow(fresh); !reflect.DeepEqual(stepwise, atOnce) {
			t.Fatalf("step by step: %v\nat once: %v", stepwise, atOnce)
		}
		same := func(a, b journal.Problem) bool { return a.Subject == b.Subject && a.Message == b.Message }
		if !slices.EqualFunc(j.Problems(), freshJournal.Problems(), same) {
			t.Fatalf("step by step: %v\nat once: %v", j.Problems(), freshJournal.Problems())
		}
	})
}

func TestALiveNodeKeepsItsSubnet(t *testing.T) {
	for _, c := range []struct {
		oldLive, newLive bool
		newSubnet, want  string
	}{
		{true, true, "10.244.1.0/24", "[old]"},
		{true, false, "10.244.1.0/24", "[old]"},
		{true, true, "10.244.1.128/25", "[old]"},
		{true, true, "10.244.0.0/22", "[old]"},
		{false, true, "10.244.1.0/24", "[new]"},
		{false, false, "10.244.1.0/24", "[new]"},
		{true, true, "10.244.2.0/24", "[new old]"},
	} {
		older, newer := lease("old", 1, 1, 1, 1), lease("new", 2, 2, 2, 2)
		older.Live, newer.Live, newer.Endpoints[subnet.IPv4].Subnet = c.oldLive, c.newLive, netip.MustParsePrefix(c.newSubnet)
		table, _ := newTable(older, newer)
		accepted, _ := table.Settle()
		var names []string
		for key := range accepted {
			names = append(names, key.Name)
		}
		if slices.Sort(names); fmt.Sprint(names) != c.want {
			t.Errorf("%+v: accepted %s", c, names)
		}
	}
}

func TestOneLeaseChangesOnePeer(t *testing.T) {
	table, _ := newTable(lease("a", 1, 1, 1, 1), lease("b", 2, 2, 2, 2), lease("c", 3, 3, 3, 3))
	table.Settle()
	table.Record(subnet.Changes{"b": lease("b", 2, 2, 4, 4)})
	if _, changes := table.Settle(); len(changes) != 1 || changes[0].Name != "b" {
		t.Errorf("got %v", changes)
	}
}
