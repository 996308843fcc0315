package domains

import (
	"encoding/binary"
)

// A stream cuts one direction of a TCP connection into DNS messages. One that was
// under way before it was first seen is taken to be between two messages.
type stream struct {
	started bool
	// next is the sequence number that follows partial, the start of a message.
	next    uint32
	partial []byte
}

// receive yields the messages that a segment completes. One that is ahead of its
// turn must be dropped, or the receiver could complete a message that this has not.
func (s *stream) receive(segment segment, yield func(message []byte)) (inTurn bool) {
	seq := segment.seq
	if segment.flags&flagSYN != 0 {
		seq++
		*s = stream{}
	}
	if !s.started {
		s.started, s.next = true, seq
	}
	seen := int(int32(s.next - seq))
	if seen < 0 || seen >= len(segment.payload) {
		return seen >= 0 || len(segment.payload) == 0
	}
	s.next += uint32(len(segment.payload) - seen)
	s.partial = append(s.partial, segment.payload[seen:]...)
	rest := s.partial
	for len(rest) >= 2 && len(rest) >= 2+int(binary.BigEndian.Uint16(rest)) {
		end := 2 + int(binary.BigEndian.Uint16(rest))
		yield(rest[2:end])
		rest = rest[end:]
	}
	if len(rest) < len(s.partial) {
		s.partial = append([]byte(nil), rest...) // It lets go of the messages that were read.
	}
	return true
}

// acknowledged skips what the receiver got unseen, as when the queue was full.
func (s *stream) acknowledged(ack uint32) {
	if s.started && int32(ack-s.next) > 0 {
		s.next, s.partial = ack, nil
	}
}
