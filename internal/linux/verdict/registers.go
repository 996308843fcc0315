package verdict

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/subnet"
)

// registers is the memory of one rule.
type registers struct {
	data [128]byte
	// widths holds, by offset, the size of what was stored there.
	widths [128]int
	known  [128]bool
}

func offset(register uint32) int {
	if register < unix.NFT_REG32_00 {
		return 16 * int(register)
	}
	return 16 + 4*int(register-unix.NFT_REG32_00)
}

// store sets a register. An empty value is one that is not known.
func (r *registers) store(register uint32, value []byte) {
	at, width := offset(register), (len(value)+3)&^3
	clear(r.data[at : at+width])
	copy(r.data[at:], value)
	r.widths[at] = width
	for i := range max(width, 4) {
		r.known[at+i] = len(value) > 0
	}
}

// load returns a copy of a register, or nil if any of it is not known.
func (r *registers) load(register uint32, size int) []byte {
	if slices.Contains(r.known[offset(register):][:size], false) {
		return nil
	}
	return slices.Clone(r.data[offset(register):][:size])
}

// forget follows each test. The library leaves out the expressions that it
// cannot parse, and the next test must not read an earlier value in their place.
func (r *registers) forget() { clear(r.known[:]) }

func (r *registers) test(register uint32, size int, holds func([]byte) bool) match {
	defer r.forget()
	if value := r.load(register, size); value != nil {
		return matchIf(holds(value))
	}
	return maybe
}

// within compares a concatenation with its bounds, field by field.
func (r *registers) within(register uint32, low, high []byte) bool {
	key := r.load(register, len(low))
	for at := 0; at < len(key); {
		end := min(at+max(r.widths[offset(register)+at], 4), len(key))
		if !between(low[at:end], key[at:end], high[at:end]) {
			return false
		}
		at = end
	}
	return true
}

func number(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

func (p Packet) conntrack(key expr.CtKey) []byte {
	const destNAT = 1 << 5
	switch {
	case key == expr.CtKeySTATE && p.Reply:
		return number(nft.Established)
	case p.Reply:
		return nil
	case key == expr.CtKeySTATE:
		return number(nft.New)
	case key == expr.CtKeyDIRECTION:
		return []byte{0}
	case key == expr.CtKeySTATUS && p.Translated:
		return number(destNAT)
	case key == expr.CtKeySTATUS, key == expr.CtKeyMARK && !p.marked:
		return number(0)
	}
	return nil
}

func (p Packet) meta(key expr.MetaKey) []byte {
	name := func(name string) []byte { return append([]byte(name), make([]byte, unix.IFNAMSIZ)...)[:unix.IFNAMSIZ] }
	index := func(name string) []byte {
		if device, err := net.InterfaceByName(name); err == nil {
			return number(uint32(device.Index))
		}
		return number(0)
	}
	switch key {
	case expr.MetaKeyNFPROTO:
		return []byte{byte(nft.FamilyOf(p.family()))}
	case expr.MetaKeyPROTOCOL:
		return binary.BigEndian.AppendUint16(nil, nft.EtherTypeOf(p.family()))
	case expr.MetaKeyL4PROTO:
		return []byte{p.Protocol}
	case expr.MetaKeyMARK:
		if p.hasUnknownMark() {
			return nil
		}
		return number(0)
	case expr.MetaKeyIIFNAME:
		return name(p.In)
	case expr.MetaKeyOIFNAME:
		return name(p.Out)
	case expr.MetaKeyIIF:
		return index(p.In)
	case expr.MetaKeyOIF:
		return index(p.Out)
	default:
		return nil
	}
}

// payload returns a field of the packet's headers, or nil if it is not known.
func (p Packet) payload(e *expr.Payload) []byte {
	source, dest := p.Source.Addr().AsSlice(), p.Dest.Addr().AsSlice()
	port := func(end netip.AddrPort) []byte {
		if end.Port() == 0 {
			return nil
		}
		return binary.BigEndian.AppendUint16(nil, end.Port())
	}
	var fields map[uint32][]byte // By offset.
	switch {
	case e.Base == expr.PayloadBaseTransportHeader:
		fields = map[uint32][]byte{0: port(p.Source), 2: port(p.Dest)}
	case e.Base == expr.PayloadBaseNetworkHeader && p.family() == subnet.IPv4:
		fields = map[uint32][]byte{9: {p.Protocol}, 12: slices.Concat(source, dest), 16: dest}
	case e.Base == expr.PayloadBaseNetworkHeader:
		fields = map[uint32][]byte{6: {p.Protocol}, 8: slices.Concat(source, dest), 24: dest}
	}
	if field := fields[e.Offset]; int(e.Len) <= len(field) {
		return field[:e.Len]
	}
	return nil
}
