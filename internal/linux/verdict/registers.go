package verdict

import (
	"encoding/binary"
	"net"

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
}

func offset(register uint32) int {
	if register < unix.NFT_REG32_00 {
		return 16 * int(register)
	}
	return 16 + 4*int(register-unix.NFT_REG32_00)
}

// store reports whether there was a value to store.
func (r *registers) store(register uint32, value []byte) bool {
	at, width := offset(register), (len(value)+3)&^3
	clear(r.data[at : at+width])
	copy(r.data[at:], value)
	r.widths[at] = width
	return len(value) > 0
}

func (r *registers) load(register uint32, size int) []byte {
	return r.data[offset(register):][:size]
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

func conntrack(key expr.CtKey) []byte {
	return map[expr.CtKey][]byte{
		expr.CtKeySTATE: number(nft.New), expr.CtKeySTATUS: number(0), expr.CtKeyMARK: number(0), expr.CtKeyDIRECTION: {0},
	}[key]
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

// payload returns bytes of the packet's headers, as far as they are known.
func (p Packet) payload(e *expr.Payload) []byte {
	const hops = 64
	var header []byte
	switch {
	case e.OperationType != expr.PayloadLoad:
	case e.Base == expr.PayloadBaseTransportHeader && p.Dest.Port() != 0:
		header = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(nil, p.Source.Port()), p.Dest.Port())
	case e.Base == expr.PayloadBaseNetworkHeader:
		header = [...][]byte{
			subnet.IPv4: {0: 0x45, 8: hops, 9: p.Protocol, 11: 0},
			subnet.IPv6: {0: 0x60, 6: p.Protocol, 7: hops},
		}[p.family()]
		header = append(append(header, p.Source.Addr().AsSlice()...), p.Dest.Addr().AsSlice()...)
	}
	if int(e.Offset+e.Len) > len(header) {
		return nil
	}
	return header[e.Offset:][:e.Len]
}
