package nft

import (
	"encoding/binary"
	"strconv"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
)

// Constant returns a field that is n in every packet, to match Number(n). In a
// Concat it lets one set stand for many: the kernel finds a set by searching a
// list, so the time to write a table grows with the square of its sets.
//
// nft has no syntax for a constant in a key, so it is the mark with every bit overwritten.
func Constant(n uint32) Field {
	return newField("meta mark & 0 | "+strconv.FormatUint(uint64(n), 10), nftables.TypeMark, func(register uint32) expr.Any {
		return constantLoad{&expr.Meta{Key: expr.MetaKeyMARK, Register: register}, &expr.Bitwise{
			SourceRegister: register, DestRegister: register, Len: 4, Mask: make([]byte, 4), Xor: binary.NativeEndian.AppendUint32(nil, n),
		}}
	})
}

// A constantLoad is two expressions in the place of one.
type constantLoad struct {
	*expr.Meta
	overwrite *expr.Bitwise
}
