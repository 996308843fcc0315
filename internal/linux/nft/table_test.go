package nft

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"twill/internal/journal"
	"twill/internal/lab/sandbox"
	"twill/subnet"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var (
	testID = ID{Inet, "test"}
	source = Source(subnet.IPv4)
)

// A rig is a connection in a network namespace of its own.
type rig struct {
	*Conn
	tb      testing.TB
	ns      *sandbox.Namespace
	journal *journal.Journal
	wakeups chan struct{}
}

func newRig(tb testing.TB) *rig {
	r := &rig{tb: tb, ns: sandbox.Isolate(tb), journal: journal.New(slog.New(slog.DiscardHandler)), wakeups: make(chan struct{}, 1)}
	var err error
	if r.Conn, err = Open(); err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = r.Close() })
	return r
}

func (r *rig) watch() {
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() {
		ended <- r.Run(ctx, func() {
			select {
			case r.wakeups <- struct{}{}:
			default:
			}
		})
	}()
	r.tb.Cleanup(func() {
		cancel()
		if err := <-ended; err != nil {
			r.tb.Error(err)
		}
	})
}

func receive[T any](tb testing.TB, from <-chan T) (value T) {
	tb.Helper()
	select {
	case value = <-from:
	case <-time.After(time.Minute):
		tb.Fatal("nothing came")
	}
	return value
}

func (r *rig) commit(table *Table) {
	r.tb.Helper()
	if err := table.Commit(); err != nil {
		r.tb.Fatal(err)
	}
}

func (r *rig) write(id ID, ruleset Ruleset) *Table {
	r.tb.Helper()
	table := r.Table(id, r.journal)
	table.Replace(ruleset)
	r.commit(table)
	return table
}

// list returns a table as nft prints it, in an order that ignores its history.
func (r *rig) list(id ID) string {
	text, _ := r.ns.Exec("nft", "--stateless", "list", "table", id.Family.String(), id.Name)
	_, body, _ := strings.Cut(text, "{\n")
	blocks := strings.Split(strings.TrimSuffix(body, "}\n"), "\n\t}\n")
	for i, block := range blocks {
		block, elements, _ := strings.Cut(block, "elements = {")
		sorted := strings.Split(strings.Join(strings.Fields(strings.TrimSuffix(elements, "}")), " "), ", ")
		slices.Sort(sorted)
		blocks[i] = strings.TrimSpace(block) + " " + strings.Join(sorted, ", ")
	}
	slices.Sort(blocks)
	return strings.Join(blocks, "\n")
}

func host(n int) Value {
	return Addr(netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}))
}

func cidr(text string) Value { return Prefix(netip.MustParsePrefix(text)) }

// The nft program is the reference: it must make the same of the printed form.
func TestRulesetMeansWhatItPrints(t *testing.T) {
	t.Parallel()
	service := Concat(Dest(subnet.IPv6), SourcePort, DestPort)
	ruleset := Ruleset{
		Sets: map[string]Set{
			"hosts":  {Key: source, Counters: true, Elements: []Element{Key(host(1)), Key(host(2))}},
			"ranges": {Key: source, Interval: true, Elements: []Element{Key(cidr("0.0.0.0/8")), Key(cidr("10.0.0.0/9")), Key(cidr("128.0.0.0/1"))}},
			"names":  {Key: InName, Verdicts: true, Elements: []Element{Key(Name("eth0")).To(Jump("inner")), Key(Name("eth1")).To(Drop)}},
			"services": {Key: service, Interval: true, Elements: []Element{
				Key(cidr("fd00::/64"), Port(7), Range(Port(80), Port(90))),
			}},
			"seen": {Key: source, Timeout: time.Hour, Size: 10},
		},
		Chains: map[string]Chain{
			"inner": {Rules: []Rule{{source.Record("seen")}, {Counter, Return}}},
			"first": {Hook: Filter(Forward, -10), Rules: []Rule{
				{CtState.Has(Established | Related), Accept},
				{source.In("hosts"), Dest(subnet.IPv4).NotIn("ranges"), Goto("inner")},
				{source.Is(cidr("10.0.0.0/12")), Dest(subnet.IPv4).IsNot(host(3)), Drop},
				{InName.Map("names")},
				{Network(40, 2).Clear(0x0f, 0xff), Drop},
				{service.In("services"), Accept},
				{OutName.Is(NamePrefix("veth")), Mark.Lacks(0x4000), CtDirection.Is(Reply), Drop},
				{Protocol.Is(Proto(unix.IPPROTO_UDP)), DestPort.Is(Range(Port(5), Port(9))), Transport(12, 3).Is(Bytes(0, 0, 1)), Drop},
			}},
			"translate": {Hook: NAT(Postrouting, 110), Rules: []Rule{{SourceType.Is(Local), KeepSource(subnet.IPv4)}, {Masquerade(true)}}},
		},
	}
	r := newRig(t)
	r.write(testID, ruleset)
	r.ns.Sh("nft -f - <<'END'\ntable inet reference {\n%s}\nEND", ruleset)
	if diff := cmp.Diff(r.list(ID{Inet, "reference"}), r.list(testID)); diff != "" {
		t.Errorf("(-nft +ours):\n%s", diff)
	}
}

func drawRuleset(t *rapid.T) Ruleset {
	small := rapid.IntRange(0, 3)
	ruleset := Ruleset{Chains: map[string]Chain{}, Sets: map[string]Set{}}
	verdicts := []Verdict{Accept, Drop}
	for _, name := range []string{"a", "b"} {
		if small.Draw(t, "chain") > 0 {
			ruleset.Chains[name] = Chain{Rules: []Rule{{Count(fmt.Sprint("n", small.Draw(t, "counter")))}}}
			verdicts = append(verdicts, Goto(name))
		}
	}
	rules := []Rule{{rapid.SampledFrom(verdicts).Draw(t, "last")}}
	add := func(name string, set Set, use Expr, element func(int) Element) {
		if small.Draw(t, name) == 0 {
			return
		}
		for _, n := range rapid.SliceOfDistinct(small, rapid.ID).Draw(t, "elements") {
			set.Elements = append(set.Elements, element(n))
		}
		ruleset.Sets[name], rules = set, append([]Rule{{use}}, rules...)
	}
	add("plain", Set{Key: source}, source.In("plain"), func(n int) Element { return Key(host(n)) })
	add("ranges", Set{Key: source, Interval: true}, source.In("ranges"), func(n int) Element { return Key(Range(host(4*n), host(4*n+3+n%2))) })
	add("routes", Set{Key: source, Verdicts: true}, source.Map("routes"), func(n int) Element {
		return Key(host(n)).To(rapid.SampledFrom(verdicts).Draw(t, "verdict"))
	})
	pair := Concat(source, DestPort)
	add("pairs", Set{Key: pair, Interval: true}, pair.In("pairs"), func(n int) Element { return Key(host(n), Range(Port(1), Port(9))) })
	ruleset.Chains["base"] = Chain{Hook: Filter(Input, 0), Rules: rules}
	return ruleset
}

func TestChangesAddUpToTheWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	example := rapid.Custom(drawRuleset)
	table := r.write(testID, example.Example(0))
	for seed := 1; seed <= 25; seed++ {
		// Whatever is described between two commits leaves no trace.
		table.Replace(example.Example(-seed))
		ruleset := example.Example(seed)
		table.Replace(ruleset)
		// Commit would hide a failure here by writing the whole table.
		if err := r.transact(testID, table.writeChanges); err != nil {
			t.Fatalf("%v, on the way to:\n%s", err, ruleset)
		}
		table.settle()
		r.write(ID{Inet, "whole"}, ruleset)
		if diff := cmp.Diff(r.list(ID{Inet, "whole"}), r.list(testID)); diff != "" {
			t.Fatalf("(-whole +changed):\n%s\nwant:\n%s", diff, ruleset)
		}
	}
}

func large(chains, elements int) Ruleset {
	ruleset := Ruleset{Chains: map[string]Chain{}, Sets: map[string]Set{}}
	routes := Set{Key: source, Verdicts: true}
	for n := range chains {
		name := fmt.Sprint("policy-", n)
		ruleset.Sets[name] = Set{Key: source, Elements: []Element{Key(host(n))}}
		ruleset.Chains[name] = Chain{Rules: []Rule{{source.In(name), Accept}, {Count("refused"), Drop}}}
	}
	for n := range elements {
		routes.Elements = append(routes.Elements, Key(host(n)).To(Goto(fmt.Sprint("policy-", n%chains))))
	}
	ruleset.Sets["routes"] = routes
	ruleset.Chains["base"] = Chain{Hook: Filter(Forward, 0), Rules: []Rule{{source.Map("routes")}}}
	return ruleset
}

func TestLargeTableTakesSmallChanges(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.write(testID, large(1000, 10))
	table := r.write(testID, large(1000, 10000))
	if elements, err := r.Elements(testID, "routes"); len(elements) != 10000 {
		t.Fatalf("%d elements: %v", len(elements), err)
	}

	// Another connection's queue shows what the kernel was asked to do.
	witness, err := Open()
	if err != nil {
		t.Fatal(err)
	}
	defer witness.Close()
	table.Replace(large(1000, 10001))
	table.PutChain("policy-7", Chain{Rules: []Rule{{Drop}}})
	r.commit(table)
	var kinds []uint8
	for !slices.Contains(kinds, unix.NFT_MSG_NEWGEN) {
		events, err := witness.events.Receive()
		if err != nil {
			t.Fatal(err)
		}
		for _, e := range events {
			kinds = append(kinds, uint8(e.Header.Type))
		}
	}
	want := []uint8{unix.NFT_MSG_DELRULE, unix.NFT_MSG_DELRULE, unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_NEWRULE, unix.NFT_MSG_NEWGEN}
	if !slices.Equal(kinds, want) {
		t.Errorf("the kernel did %v, want %v", kinds, want)
	}
}

func TestOneSetWithASourceStandsForMany(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.ns.Sh("ip route add local 10.0.0.0/8 dev lo")
	banned := func(tag uint32) Field { return Concat(Constant(tag), CtServer(subnet.IPv4)) }
	elements := map[Element]bool{Key(Number(7), host(1)): true, Key(Number(8), host(2)): true}
	table := r.write(testID, Ruleset{
		Sets: map[string]Set{"banned": {Key: banned(0), Source: maps.Keys(elements)}},
		Chains: map[string]Chain{"out": {Hook: Filter(Output, 0), Rules: []Rule{
			{Protocol.Is(Proto(unix.IPPROTO_UDP)), CtServerPort.Is(Port(9)), banned(7).In("banned"), Drop},
		}}},
	})
	socket, err := net.ListenUDP("udp4", nil)
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	expectBanned := func(want int) {
		t.Helper()
		for n := 1; n <= 4; n++ {
			_, err := socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(Key(host(n)).Addr(), 9))
			if errors.Is(err, unix.EPERM) != (n == want) {
				t.Errorf("a packet to host %d got %v, in:\n%s", n, err, r.list(testID))
			}
		}
	}
	expectBanned(1)

	for _, n := range []int{3, 4} {
		elements[Key(Number(7), host(n))] = true
		table.Add("banned", Key(Number(7), host(n)))
	}
	for _, n := range []int{1, 4} {
		delete(elements, Key(Number(7), host(n)))
		table.Remove("banned", Key(Number(7), host(n)))
	}
	// Commit would hide a failure here by writing the whole table.
	if err := r.transact(testID, table.writeChanges); err != nil {
		t.Fatal(err)
	}
	expectBanned(3)
	r.ns.Sh("rules=$(nft list ruleset) && nft flush ruleset && echo \"$rules\" | nft -f -")
	expectBanned(3)
	if err := table.rewrite(); err != nil {
		t.Fatal(err)
	}
	expectBanned(3)
}

func TestPiecesAddUpToTheWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	ranges, chains := Set{Key: source, Interval: true}, map[string]Chain{"old": {}}
	table := r.write(testID, Ruleset{Chains: chains})
	for n := range 2*pieceSize + 1 {
		ranges.Elements = append(ranges.Elements, Key(Range(host(4*n), host(4*n+2))))
		chains[fmt.Sprint("new-", n)] = Chain{Rules: []Rule{{source.In("ranges"), Jump("old")}}}
	}
	whole := Ruleset{Sets: map[string]Set{"ranges": ranges}, Chains: chains}
	table.Replace(whole)
	// Commit would hide a failure here by writing the whole table.
	if err := r.transact(testID, table.writeInPieces); err != nil {
		t.Fatal(err)
	}
	pieces := r.list(testID)
	if r.write(testID, whole); r.list(testID) != pieces {
		t.Error("the pieces differ from the whole")
	}
}

func TestAWriteThatOutlastsTheDeadlineSucceedsOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	err := r.transact(testID, func(tx *transaction) {
		tx.addTable()
		tx.check(r.socket.SetDeadline(time.Now().Add(-time.Second)))
	})
	if listing := r.ns.Sh("nft list tables"); err != nil || !strings.Contains(listing, testID.String()) {
		t.Errorf("got %v, and the tables %q", err, listing)
	}
}

func TestADedicatedConnHoldsUpNoOtherAndIsNotHeard(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	dedicated, err := r.Dedicated()
	if err != nil {
		t.Fatal(err)
	}
	changes := make(chan Change, 3)
	r.Subscribe(Interest{Table: testID}, func(change Change) { changes <- change })
	r.watch()
	err = dedicated.transact(testID, func(tx *transaction) {
		tx.check(r.transact(testID, (*transaction).addTable))
		tx.addChain("own", Hook{})
	})
	r.ns.Sh("nft add chain inet test foreign")
	if change := receive(t, changes); err != nil || change.Program != "nft" {
		t.Errorf("got %v, and first heard %+v", err, change)
	}
}

func TestRestartKeepsHooksAndCounters(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	ruleset := Ruleset{Chains: map[string]Chain{"out": {Hook: Filter(Output, 0), Rules: []Rule{{Count("sent"), Drop}}}}}
	r.write(testID, ruleset)
	socket, err := net.Dial("udp", "127.0.0.1:9")
	if err != nil {
		t.Fatal(err)
	}
	defer socket.Close()
	if _, err := socket.Write([]byte("x")); !errors.Is(err, unix.EPERM) {
		t.Fatalf("the packet was not dropped: %v", err)
	}
	want := r.list(testID)

	r.ns.Sh("nft 'add chain inet test old; add counter inet test old; add map inet test old { type mark : verdict; elements = { 1 : jump old } }; add rule inet test old tcp dport { 1, 2 } drop'")
	table := r.write(testID, ruleset)
	if counters, err := r.Counters(testID); counters["sent"].Packets != 1 || r.list(testID) != want {
		t.Errorf("counters %v, %v, in:\n%s", counters, err, r.list(testID))
	}

	table.Replace(Ruleset{})
	r.commit(table)
	if exists, err := r.Exists(testID); exists || err != nil {
		t.Errorf("an empty table exists = %t, %v", exists, err)
	}
}

func TestRefusedCommitChangesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	table := r.write(testID, large(2, 2))
	before := r.list(testID)
	table.Add("policy-0", Key(host(9)))
	table.PutChain("broken", Chain{Rules: []Rule{{Jump("nowhere")}}})
	if err := table.Commit(); !errors.Is(err, unix.ENOENT) || strings.Contains(err.Error(), "\n") || r.list(testID) != before {
		t.Fatalf("error %v, and the table is:\n%s", err, r.list(testID))
	}
	table.DeleteChain("broken")
	r.commit(table)
	if elements, err := r.Elements(testID, "policy-0"); len(elements) != 2 {
		t.Errorf("the change that waited is lost: %v, %v", elements, err)
	}
}

func BenchmarkWholeTable(b *testing.B) {
	r, ruleset := newRig(b), large(1000, 10000)
	for b.Loop() {
		r.write(testID, ruleset)
	}
}

func BenchmarkOneElement(b *testing.B) {
	for _, size := range []int{100, 5000, 50000} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			r, peers := newRig(b), Set{Key: source}
			for n := range size {
				peers.Elements = append(peers.Elements, Key(host(n)))
			}
			table := r.write(testID, Ruleset{Sets: map[string]Set{"peers": peers}})
			for n := size; b.Loop(); n++ {
				table.Add("peers", Key(host(n)))
				table.Remove("peers", Key(host(n-size)))
				r.commit(table)
			}
		})
	}
}
