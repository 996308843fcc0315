package domains

import (
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"
	"golang.org/x/sys/unix"
)

// What is kept for one pod. Past these limits the oldest is forgotten.
const (
	maxQuestions   = 512
	maxConnections = 16
)

// A socketPair is a pod's end and a resolver's.
type socketPair struct {
	pod, resolver netip.AddrPort
	protocol      uint8
}

type openQuestion struct {
	socketPair
	question
}

type connection struct{ queries, answers stream }

// A matcher pairs the answers to one pod with its questions.
type matcher struct {
	questions   recent[openQuestion, struct{}]
	connections recent[socketPair, *connection]
}

// observe takes a segment between the pod and a resolver, yields what it resolves
// for the pod, and reports whether it may go on.
func (m *matcher) observe(s segment, fromPod bool, yield func(resolution)) (pass bool) {
	pair := socketPair{s.to, s.from, s.protocol}
	if fromPod {
		pair.pod, pair.resolver = s.from, s.to
	}
	read := func(message []byte) {
		var parser dnsmessage.Parser
		header, q, ok := readQuestion(&parser, message)
		switch key := (openQuestion{pair, q}); {
		case !ok || header.Response == fromPod:
		case fromPod:
			m.questions.put(key, struct{}{}, maxQuestions)
		case header.RCode == dnsmessage.RCodeSuccess:
			// The question stays open: if it was sent twice, the pod may take the second answer.
			if _, asked := m.questions.get(key); asked {
				yield(readResolution(&parser, q))
			}
		}
	}
	if s.protocol == unix.IPPROTO_UDP {
		read(s.payload)
		return true
	}

	c, known := m.connections.get(pair)
	if !known && len(s.payload) == 0 && s.flags&flagSYN == 0 {
		return true
	}
	if !known {
		c = &connection{}
	}
	m.connections.put(pair, c, maxConnections)
	own, other := &c.answers, &c.queries
	if fromPod {
		own, other = other, own
	}
	if s.flags&flagACK != 0 {
		other.acknowledged(s.ack)
	}
	return own.receive(s, read)
}

// recent is a map that keeps at least its last n keys, and at most twice as many.
type recent[K comparable, V any] struct{ newer, older map[K]V }

func (r *recent[K, V]) get(key K) (value V, found bool) {
	if value, found = r.newer[key]; !found {
		value, found = r.older[key]
	}
	return value, found
}

func (r *recent[K, V]) put(key K, value V, n int) {
	if _, found := r.newer[key]; r.newer == nil || !found && len(r.newer) >= n {
		r.newer, r.older = map[K]V{}, r.newer
	}
	r.newer[key] = value
}
