package nft

import (
	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

// A connection's two tuples.
const (
	originalTuple = 0
	replyTuple    = 1
)

// CtServerPort is the port that answers a packet's connection, after any NAT. A
// rule must match the Protocol first, or nft cannot load it again.
var CtServerPort = tupleField("ct reply proto-src", nftables.TypeInetService, unix.NFT_CT_PROTO_SRC, replyTuple)

// CtClient returns the address that opened a packet's connection, before any NAT.
func CtClient(family subnet.Family) Field { return tupleSource(family, "original", originalTuple) }

// CtServer returns the address that answers a packet's connection, after any NAT.
func CtServer(family subnet.Family) Field { return tupleSource(family, "reply", replyTuple) }

func tupleSource(family subnet.Family, name string, tuple uint8) Field {
	source := Source(family).parts[0]
	key := [...]expr.CtKey{unix.NFT_CT_SRC_IP, unix.NFT_CT_SRC_IP6}[family]
	field := tupleField("ct "+name+" "+source.text, source.datatype, key, tuple)
	field.parts[0].needs, field.parts[0].checksFamily = source.needs, true
	return field
}

func tupleField(text string, datatype nftables.SetDatatype, key expr.CtKey, tuple uint8) Field {
	return newField(text, datatype, func(register uint32) expr.Any {
		return tupleLoad{&expr.Ct{Key: key, Register: register}, tuple}
	})
}

// A tupleLoad is a ct expression with a direction, which the library encodes in
// four bytes where the kernel reads one.
type tupleLoad struct {
	*expr.Ct
	tuple uint8
}
