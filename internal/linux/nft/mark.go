package nft

import (
	"encoding/binary"
	"fmt"

	"github.com/google/nftables/expr"
)

// SetMarkBits sets some bits of the packet's mark, and leaves the others.
func SetMarkBits(bits uint32) Expr {
	return changeMark(fmt.Sprintf("| %#x", bits), ^bits, bits)
}

// ClearMarkBits clears some bits of the packet's mark, and leaves the others.
func ClearMarkBits(bits uint32) Expr {
	return changeMark(fmt.Sprintf("& %#x", ^bits), ^bits, 0)
}

func changeMark(text string, keep, flip uint32) Expr {
	return step{"meta mark set meta mark " + text, Mark, []expr.Any{
		&expr.Bitwise{
			SourceRegister: register, DestRegister: register, Len: 4,
			Mask: binary.NativeEndian.AppendUint32(nil, keep), Xor: binary.NativeEndian.AppendUint32(nil, flip),
		},
		&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: register},
	}}
}

// SetPriority sets the packet's priority, which tc reads as a class.
func SetPriority(priority uint32) Expr {
	return Raw(fmt.Sprint("meta priority set ", priority),
		&expr.Immediate{Register: register, Data: binary.NativeEndian.AppendUint32(nil, priority)},
		&expr.Meta{Key: expr.MetaKeyPRIORITY, SourceRegister: true, Register: register})
}
