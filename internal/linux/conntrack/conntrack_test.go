package conntrack

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"twill/internal/lab/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

var addr = netip.MustParseAddr

func tuple(protocol uint8, source, dest string) Tuple {
	return Tuple{Protocol: protocol, Source: netip.MustParseAddrPort(source), Dest: netip.MustParseAddrPort(dest)}
}

func open(t testing.TB) (*sandbox.Namespace, *Conn) {
	t.Helper()
	ns := sandbox.Isolate(t)
	c, err := Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return ns, c
}

func list(t testing.TB, c *Conn, filter Filter) (entries []Entry) {
	t.Helper()
	if err := c.Each(t.Context(), filter, func(e Entry) error { entries = append(entries, e); return nil }); err != nil {
		t.Fatal(err)
	}
	return entries
}

// examples has the conntrack program write entries of every kind, and returns their number.
func examples(t *testing.T, ns *sandbox.Namespace) int {
	t.Helper()
	entries := []string{
		"-p tcp -s 10.0.0.1 -d 10.0.0.2 --sport 1000 --dport 80 --state ESTABLISHED -u SEEN_REPLY,ASSURED",
		"-p tcp -s fd00::1 -d fd00::2 --sport 1000 --dport 80 --state ESTABLISHED -u SEEN_REPLY",
		"-p udp -s 10.0.0.1 -d 10.96.0.10 --sport 1000 --dport 53 --dst-nat 10.0.0.3",
		"-p udp -s 10.0.0.2 -d 10.0.0.1 --sport 1000 --dport 80 --zone 7",
		"-p udp -s 10.0.0.3 -d 10.0.0.1 --sport 1000 --dport 80 --orig-zone 8",
		"-p udp -s fd00::2 -d fd00::1 --sport 1000 --dport 53",
		"-p icmp -s 10.0.0.1 -d 10.0.0.2 --icmp-type 8 --icmp-code 0 --icmp-id 9",
		"-p icmpv6 -s fd00::1 -d fd00::2 --icmpv6-type 128 --icmpv6-code 0 --icmpv6-id 9",
		"-p 4 -s 10.0.0.1 -d 10.0.0.2",
	}
	ns.Sh("nft 'add table ip nat; add chain ip nat out { type nat hook output priority 0; }'")
	for _, entry := range entries {
		ns.Sh("%s -I %s -t 1000", sandbox.Tool(t, "conntrack"), entry)
	}
	return len(entries)
}

// fill adds UDP entries from distinct clients, to 1,000 ports of one server.
func fill(t testing.TB, c *Conn, count int) {
	t.Helper()
	for n := range count {
		original := Tuple{
			Protocol: unix.IPPROTO_UDP, Dest: netip.AddrPortFrom(addr("192.0.2.1"), uint16(1+n%1000)),
			Source: netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, byte(n >> 16), byte(n >> 8), byte(n)}), 1000),
		}
		const start = unix.NLMSG_HDRLEN + netfilterHeader
		request, reply := messageFor(opUpdate, original), messageFor(opUpdate, original.Reversed())
		request.bytes(attrReply|unix.NLA_F_NESTED, reply[start+unix.NLA_HDRLEN:]...)
		request.uint32(attrTimeout, 1000)
		copy(request, newMessage(opUpdate, unix.NLM_F_ACK|unix.NLM_F_CREATE, unix.AF_INET))
		if err := c.requests.exchange(t.Context(), request, nil); err != nil {
			t.Fatal(err)
		}
	}
}

func TestEveryKindOfEntryIsFoundAndDeleted(t *testing.T) {
	t.Parallel()
	ns, c := open(t)
	count := examples(t, ns)
	entries := list(t, c, Filter{})
	if len(entries) != count {
		t.Fatalf("listed %d of %d: %+v", len(entries), count, entries)
	}
	for _, e := range entries {
		later := e
		later.ID++
		if err := c.Delete(later); err != nil {
			t.Error(err)
		}
		for _, key := range []Tuple{e.Original, e.Reply} {
			if found, err := c.Get(key); err != nil || found.ID != e.ID {
				t.Errorf("%+v: found %+v, %v", key, found, err)
			}
		}
		if err := errors.Join(c.Delete(e), c.Delete(e)); err != nil {
			t.Error(err)
		}
		if _, err := c.Get(e.Original); !errors.Is(err, ErrNotFound) {
			t.Errorf("%+v: got %v after its deletion", e.Original, err)
		}
	}
	if left := ns.Sh("conntrack -L; conntrack -L -f ipv6"); strings.Contains(left, "src=") {
		t.Errorf("left:\n%s", left)
	}
}

func TestAnEmptyEntryDeletesNothing(t *testing.T) {
	t.Parallel()
	_, c := open(t)
	fill(t, c, 3)
	if err := c.Delete(Entry{}); err == nil || len(list(t, c, Filter{})) != 3 {
		t.Errorf("got %v, and %d of 3 entries are left", err, len(list(t, c, Filter{})))
	}
}

func TestUpdateChangesOnlyWhatItNames(t *testing.T) {
	t.Parallel()
	ns, c := open(t)
	examples(t, ns)
	for _, original := range []Tuple{tuple(unix.IPPROTO_TCP, "10.0.0.1:1000", "10.0.0.2:80"), tuple(unix.IPPROTO_TCP, "[fd00::1]:1000", "[fd00::2]:80")} {
		for _, step := range []struct {
			update Update
			flags  TCPFlags
		}{
			{Update{Timeout: time.Hour, TCPFlags: TCPLiberal, TCPFlagsMask: TCPLiberal}, TCPLiberal},
			{Update{TCPFlagsMask: TCPLiberal}, 0},
		} {
			err := c.Update(original.Reversed(), step.update)
			e, getErr := c.Get(original)
			if err != nil || getErr != nil || e.Original != original || e.Reply != original.Reversed() || e.TCPState != TCPEstablished ||
				e.Status&SeenReply == 0 || e.Timeout < time.Hour/2 || e.TCPFlags[0]&TCPLiberal != step.flags || e.TCPFlags[1]&TCPLiberal != step.flags {
				t.Errorf("after %+v: %+v, %v, %v", step.update, e, err, getErr)
			}
		}
	}
	if err := c.Update(tuple(unix.IPPROTO_TCP, "10.0.0.9:1", "10.0.0.2:80"), Update{Timeout: time.Hour}); !errors.Is(err, ErrNotFound) {
		t.Errorf("got %v for an entry that does not exist", err)
	}
}

func TestTheKernelLeavesOutNothingThatAFilterSelects(t *testing.T) {
	t.Parallel()
	ns, c := open(t)
	examples(t, ns)
	all := list(t, c, Filter{})
	filters := rapid.Custom(func(t *rapid.T) Filter {
		// Each filter takes some of its fields from one entry, so that it selects something.
		e, fields := rapid.SampledFrom(all).Draw(t, "entry"), rapid.SliceOfN(rapid.Bool(), 7, 7).Draw(t, "fields")
		var f Filter
		for i, set := range []func(){
			func() { f.Family = familyOf(e.Original.Source.Addr()) }, func() { f.Protocol = e.Original.Protocol },
			func() { f.DestPort = e.Original.Dest.Port() }, func() { f.Client = e.Original.Source.Addr() },
			func() { f.Server = e.Reply.Source.Addr() }, func() { f.With = e.Status & DestNAT }, func() { f.Without = SeenReply &^ e.Status },
		} {
			if fields[i] {
				set()
			}
		}
		return f
	})
	rapid.Check(t, func(r *rapid.T) {
		filter := filters.Draw(r, "filter")
		want := slices.DeleteFunc(slices.Clone(all), func(e Entry) bool { return !filter.matches(&e) })
		if got := list(t, c, filter); len(want) == 0 || !slices.EqualFunc(got, want, func(a, b Entry) bool { return a.ID == b.ID }) {
			r.Fatalf("got %+v, want %+v", got, want)
		}
	})
}

func TestTheKernelFilters(t *testing.T) {
	t.Parallel()
	ns, c := open(t)
	examples(t, ns)
	for filter, want := range map[Filter]int{
		{Family: unix.AF_INET6}:                                          3,
		{Family: unix.AF_INET6, Protocol: unix.IPPROTO_UDP}:              1,
		{Family: unix.AF_INET, Protocol: unix.IPPROTO_UDP, DestPort: 80}: 2,
		{Family: unix.AF_INET, Client: addr("10.0.0.2")}:                 1,
		{Family: unix.AF_INET, Server: addr("10.0.0.3")}:                 1,
		{With: SeenReply, Without: Assured}:                              1,
	} {
		request, sent := newMessage(opGet, unix.NLM_F_DUMP, filter.Family), 0
		filter.encode(&request)
		if err := c.dumps.exchange(t.Context(), request, func(Entry) error { sent++; return nil }); err != nil || sent != want {
			t.Errorf("%+v: the kernel sent %d entries, want %d: %v", filter, sent, want, err)
		}
	}
}

func TestALongDump(t *testing.T) {
	t.Parallel()
	_, c := open(t)
	const count = 3000
	fill(t, c, count)

	ctx, cancel := context.WithCancel(t.Context())
	if err := c.Each(ctx, Filter{}, func(Entry) error { cancel(); return nil }); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled dump gave %v", err)
	}
	stop := errors.New("stop")
	if err := c.Each(t.Context(), Filter{}, func(Entry) error { return stop }); !errors.Is(err, stop) {
		t.Errorf("a stopped dump gave %v", err)
	}
	if err := DeleteFunc(t.Context(), Filter{}, func(e Entry) bool { return e.Original.Dest.Port() != 7 }); err != nil {
		t.Fatal(err)
	}
	if left := list(t, c, Filter{}); len(left) != count/1000 {
		t.Errorf("%d entries are left, want %d", len(left), count/1000)
	}
}

// BenchmarkDump lists a table of 200,000 entries.
func BenchmarkDump(b *testing.B) {
	_, c := open(b)
	fill(b, c, 200_000)
	for name, filter := range map[string]Filter{"all": {}, "port": {Family: unix.AF_INET, Protocol: unix.IPPROTO_UDP, DestPort: 53}} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			began := processTime(b)
			for b.Loop() {
				if err := c.Each(b.Context(), filter, func(Entry) error { return nil }); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64((processTime(b)-began).Milliseconds())/float64(b.N), "CPU-ms/op")
		})
	}
}

func processTime(b *testing.B) time.Duration {
	var used unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used); err != nil {
		b.Fatal(err)
	}
	return time.Duration(used.Nano())
}
