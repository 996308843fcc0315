package domains

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

var (
	podEnd      = netip.MustParseAddrPort("10.244.0.2:4000")
	resolverEnd = netip.MustParseAddrPort("10.96.0.10:53")
)

// message returns a query for a name, or with records its answer.
func message(id uint16, name string, records ...dnsmessage.ResourceBody) []byte {
	owner := dnsmessage.MustNewName(name)
	m := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: id, Response: len(records) > 0},
		Questions: []dnsmessage.Question{{Name: owner, Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}},
	}
	for _, body := range records {
		m.Answers = append(m.Answers, dnsmessage.Resource{Header: dnsmessage.ResourceHeader{Name: owner, Class: dnsmessage.ClassINET}, Body: body})
	}
	packed, err := m.Pack()
	if err != nil {
		panic(err)
	}
	return packed
}

var address = &dnsmessage.AResource{A: [4]byte{192, 0, 2, 1}}

func (m *matcher) send(fromPod bool, pod netip.AddrPort, payload []byte) (addresses []netip.Addr) {
	s := segment{from: resolverEnd, to: pod, protocol: unix.IPPROTO_UDP, payload: payload}
	if fromPod {
		s.from, s.to = s.to, s.from
	}
	m.observe(s, fromPod, func(found resolution) { addresses = found.addresses })
	return addresses
}

func TestOnlyTheAnswerToAQuestionCounts(t *testing.T) {
	var m matcher
	m.send(true, podEnd, message(1, "a.test."))
	m.send(true, podEnd, message(2, `q"uote.test.`))
	for name, addresses := range map[string][]netip.Addr{
		"another ID":          m.send(false, podEnd, message(2, "a.test.", address)),
		"another name":        m.send(false, podEnd, message(1, "b.test.", address)),
		"another port":        m.send(false, netip.AddrPortFrom(podEnd.Addr(), 4001), message(1, "a.test.", address)),
		"the pod's own":       m.send(true, podEnd, message(1, "a.test.", address)),
		"a name with a quote": m.send(false, podEnd, message(2, `q"uote.test.`, address)),
	} {
		if len(addresses) > 0 {
			t.Errorf("%s gave %v", name, addresses)
		}
	}
	loop := &dnsmessage.CNAMEResource{CNAME: dnsmessage.MustNewName("a.test.")}
	if got := m.send(false, podEnd, message(1, "A.Test.", loop, address)); len(got) != 1 {
		t.Errorf("the answer gave %v", got)
	}
}

func TestQuestionsTakeBoundedMemory(t *testing.T) {
	var m matcher
	for id := range uint16(10 * maxQuestions) {
		m.send(true, podEnd, message(id, "a.test."))
	}
	kept := len(m.questions.newer) + len(m.questions.older)
	if got := m.send(false, podEnd, message(9*maxQuestions, "a.test.", address)); kept > 2*maxQuestions || len(got) != 1 {
		t.Errorf("%d questions are kept, and a recent one gave %v", kept, got)
	}
}

func TestDamagedPacketsAreOnlyIgnored(t *testing.T) {
	headers := []byte{0: 0x45, 9: unix.IPPROTO_UDP, 27: 0}
	rapid.Check(t, func(t *rapid.T) {
		packet := slices.Concat(headers, message(1, "a.test.", address, address))
		for range rapid.IntRange(0, 3).Draw(t, "changes") {
			packet[rapid.IntRange(0, len(packet)-1).Draw(t, "place")] = rapid.SampledFrom([]byte{0, 6, 0x4f, 0x60, 0xc0, 0xff}).Draw(t, "byte")
		}
		var m matcher
		m.send(true, podEnd, message(1, "a.test."))
		if s, ok := parseSegment(packet[:rapid.IntRange(0, len(packet)).Draw(t, "length")]); ok {
			if got := m.send(false, podEnd, s.payload); len(got) > 2 {
				t.Fatalf("two records gave %v", got)
			}
		}
	})
}

// However segments are cut, repeated and reordered, each message is read once, and
// before the receiver can have all of it.
func TestAStreamYieldsEachMessageBeforeItsLastBytePasses(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		messages := rapid.SliceOfN(rapid.SliceOfN(rapid.Byte(), 0, 20), 1, 5).Draw(t, "messages")
		var data []byte
		var ends []int
		for _, m := range messages {
			data = append(binary.BigEndian.AppendUint16(data, uint16(len(m))), m...)
			ends = append(ends, len(data))
		}
		var s stream
		var got [][]byte
		first := rapid.SampledFrom([]uint32{0, 1<<32 - 10, 1<<31 - 10}).Draw(t, "sequence")
		s.receive(segment{seq: first - 1, flags: flagSYN}, nil)
		send := func(start, end int) {
			passed := s.receive(segment{seq: first + uint32(start), payload: data[start:end]}, func(m []byte) { got = append(got, slices.Clone(m)) })
			if passed && len(got) < len(ends) && end >= ends[len(got)] {
				t.Fatalf("bytes %d to %d passed with only %d messages read", start, end, len(got))
			}
		}
		for range rapid.IntRange(0, 20).Draw(t, "segments") {
			start := rapid.IntRange(0, len(data)-1).Draw(t, "start")
			send(start, rapid.IntRange(start+1, len(data)).Draw(t, "end"))
		}
		if send(0, len(data)); !slices.EqualFunc(got, messages, bytes.Equal) {
			t.Fatalf("got %v", got)
		}
	})
}

func TestAStreamGoesOnAfterWhatPassedUnseen(t *testing.T) {
	var s stream
	read := 0
	s.receive(segment{seq: 100, payload: []byte{0, 9, 1}}, nil)
	s.acknowledged(111)
	if !s.receive(segment{seq: 111, payload: []byte{0, 1, 7}}, func([]byte) { read++ }) || read != 1 {
		t.Errorf("%d messages were read", read)
	}
}
