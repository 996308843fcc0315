package recorder

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/connections"
	"twill/internal/linux/conntrack"
	"twill/internal/linux/nflog"
	"twill/internal/subsystem/policy"
)

// A flow is all the connections from one address to one port of another.
type flow struct {
	policy.Connection
	// asked is where the client sent them, if that was translated.
	asked netip.AddrPort
}

func newFlow(protocol uint8, client netip.Addr, server, asked netip.AddrPort) flow {
	f := flow{Connection: policy.Connection{Source: client, Destination: server.Addr(), Protocol: policy.Protocol(protocol)}}
	if protocol == unix.IPPROTO_ICMPV6 {
		f.Protocol = policy.ICMP
	}
	if nflog.HasPorts(protocol) {
		if f.Port = server.Port(); asked != server {
			f.asked = asked
		}
	}
	return f
}

func flowOfEntry(e conntrack.Entry) flow {
	return newFlow(e.Original.Protocol, e.Original.Source.Addr(), e.Reply.Source, e.Original.Dest)
}

// flowOfPacket has no Service: not all kernels can log what a packet was before its translation.
func flowOfPacket(t conntrack.Tuple, isReply bool) flow {
	if isReply {
		t = t.Reversed()
	}
	return newFlow(t.Protocol, t.Source.Addr(), t.Dest, netip.AddrPort{})
}

// A record is a flow with what is known of it. Without a verdict, it is one that conntrack reported.
type record struct {
	flow
	sourcePod, destinationPod *policy.Pod
	verdict                   connections.Verdict
	policies, rules           []string
	reason, domain            string
	count                     uint64
	first, last               time.Time
}

type recordKey struct {
	flow
	// The pods' UIDs keep apart those that had the same address.
	source, destination string
	verdict             connections.Verdict
}

func (r *record) key() recordKey {
	k := recordKey{flow: r.flow, verdict: r.verdict}
	if r.sourcePod != nil {
		k.source = r.sourcePod.UID
	}
	if r.destinationPod != nil {
		k.destination = r.destinationPod.UID
	}
	return k
}

// A table holds a bounded number of records. No source can push out another's.
type table struct {
	limit, sourceLimit int
	// lifetime, if set, is how long a record lasts after its last packet. A source
	// that has no room then also gives up its own oldest record for a new one.
	lifetime time.Duration

	records  map[recordKey]*record
	bySource map[netip.Addr]int
	// strangers counts the records whose source is no pod. Anyone can forge any number of those.
	strangers int
	// overflowed holds when each source last had no room, and the zero address when the whole table hadn't.
	overflowed map[netip.Addr]time.Time
	expired    time.Time
}

func newTable(limit, sourceLimit int) *table {
	return &table{
		limit: limit, sourceLimit: sourceLimit,
		records: map[recordKey]*record{}, bySource: map[netip.Addr]int{}, overflowed: map[netip.Addr]time.Time{},
	}
}

// add counts one sighting, and reports whether it made a new record.
func (t *table) add(seen record) (isNew bool) {
	now, key := time.Now(), seen.key()
	seen.count, seen.first, seen.last = 1, now, now
	if known := t.records[key]; known != nil {
		seen.count, seen.first = known.count+1, known.first
		*known = seen
		return false
	}
	if now.Sub(t.expired) > time.Minute {
		t.expire()
	}
	if full := len(t.records) >= t.limit || t.isStranger(&seen) && t.strangers >= t.limit/2; full || t.bySource[seen.Source] >= t.sourceLimit {
		if full {
			t.overflowed[netip.Addr{}] = now
		} else {
			t.overflowed[seen.Source] = now
		}
		if t.lifetime == 0 || t.bySource[seen.Source] == 0 {
			return false
		}
		t.removeOldest(seen.Source)
	}
	t.records[key] = &seen
	if t.bySource[seen.Source]++; t.isStranger(&seen) {
		t.strangers++
	}
	return true
}

func (t *table) isStranger(r *record) bool { return r.verdict != "" && r.sourcePod == nil }

func (t *table) removeOldest(source netip.Addr) {
	var oldest *record
	for _, r := range t.records {
		if r.Source == source && (oldest == nil || r.last.Before(oldest.last)) {
			oldest = r
		}
	}
	t.remove(oldest)
}

func (t *table) remove(r *record) {
	delete(t.records, r.key())
	if t.bySource[r.Source]--; t.bySource[r.Source] == 0 {
		delete(t.bySource, r.Source)
	}
	if t.isStranger(r) {
		t.strangers--
	}
}

func (t *table) expire() {
	if t.expired = time.Now(); t.lifetime == 0 {
		return
	}
	for _, r := range t.records {
		if time.Since(r.last) > t.lifetime {
			t.remove(r)
		}
	}
	maps.DeleteFunc(t.overflowed, func(_ netip.Addr, when time.Time) bool { return time.Since(when) > t.lifetime })
}

// list returns copies of the records, and a note for each way in which the table was full.
func (t *table) list() (records []record, notes []string) {
	for _, r := range t.records {
		records = append(records, *r)
	}
	for _, source := range slices.SortedFunc(maps.Keys(t.overflowed), netip.Addr.Compare) {
		if source.IsValid() {
			notes = append(notes, fmt.Sprintf("the table is full for %s, so some of its connections are missing", source))
		} else {
			notes = append(notes, "the table is full, so some connections are missing")
		}
	}
	return records, notes
}
