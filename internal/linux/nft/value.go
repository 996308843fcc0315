package nft

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A Value is a constant or a range of them, in the kernel's encoding.
type Value struct{ low, high string }

// Bytes returns a value as it stands in the packet.
func Bytes(b ...byte) Value {
	text := string(b)
	return Value{text, text}
}

// Addr returns an IP address.
func Addr(addr netip.Addr) Value { return Bytes(addr.AsSlice()...) }

// Prefix returns the range of addresses in a prefix.
func Prefix(prefix netip.Prefix) Value {
	low := prefix.Masked().Addr().AsSlice()
	high := make([]byte, len(low))
	for i := range high {
		high[i] = low[i] | 0xff>>min(max(prefix.Bits()-8*i, 0), 8)
	}
	return Value{string(low), string(high)}
}

// Range returns the values from low to high, both included.
func Range(low, high Value) Value { return Value{low.low, high.high} }

// Port returns a port, or any other number of two bytes in a packet.
func Port(port uint16) Value { return Bytes(binary.BigEndian.AppendUint16(nil, port)...) }

// Proto returns an IP protocol number.
func Proto(number uint8) Value { return Bytes(number) }

// Number returns a mark, an interface index or a type of address.
func Number(n uint32) Value { return Bytes(binary.NativeEndian.AppendUint32(nil, n)...) }

// Name returns an interface's name.
func Name(name string) Value {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return Bytes(padded...)
}

// NamePrefix returns the start of an interface's name, for Is and IsNot only.
func NamePrefix(prefix string) Value { return Value{prefix, prefix} }

// mask returns the bits that all values of the range share, if it is a prefix.
func (v Value) mask() (mask []byte, isPrefix bool) {
	mask = make([]byte, len(v.low))
	inHostPart := false
	for i := range mask {
		free := v.low[i] ^ v.high[i]
		if v.low[i]&free != 0 || free&(free+1) != 0 || inHostPart && free != 0xff {
			return nil, false
		}
		mask[i], inHostPart = ^free, free != 0
	}
	return mask, true
}

// An Element is a member of a Set. It is comparable.
type Element struct {
	key     Value
	verdict Verdict
	// Only a set with a Source keeps these.
	timeout time.Duration
	comment string
}

// Key returns an element with one value for each field of its set's key.
func Key(values ...Value) Element {
	if len(values) == 1 {
		return Element{key: values[0]}
	}
	low, high := make([]byte, 0, 64), make([]byte, 0, 64)
	for _, value := range values {
		padding := make([]byte, padded(len(value.low))-len(value.low))
		low = append(append(low, value.low...), padding...)
		high = append(append(high, value.high...), padding...)
	}
	if bytes.Equal(low, high) {
		return Element{key: Bytes(low...)}
	}
	return Element{key: Value{string(low), string(high)}}
}

// padded returns the room that a field takes in a concatenation: whole registers.
func padded(size int) int { return (size + 3) &^ 3 }

// To returns the element of a verdict map that leads from e's key to verdict.
func (e Element) To(verdict Verdict) Element { return Element{key: e.key, verdict: verdict} }

// Addr returns the key of an element that is a single address.
func (e Element) Addr() netip.Addr {
	addr, _ := netip.AddrFromSlice([]byte(e.key.low))
	return addr
}

func compareElements(a, b Element) int {
	return cmp.Or(cmp.Compare(a.key.low, b.key.low), cmp.Compare(a.key.high, b.key.high))
}

func (e Element) format(key Field) string {
	var texts []string
	offset := 0
	for _, part := range key.parts {
		end := min(offset+int(part.datatype.Bytes), len(e.key.low))
		offset = min(offset, end)
		texts = append(texts, part.format(Value{e.key.low[offset:end], e.key.high[offset:end]}))
		offset = padded(end)
	}
	text := strings.Join(texts, " . ")
	if e.verdict != (Verdict{}) {
		text += " : " + e.verdict.String()
	}
	return text
}
