package nft

import (
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// expression encodes one of a rule's. It writes in place those that a large policy
// has by the hundred thousand, since the library allocates for every attribute.
func (tx *transaction) expression(e expr.Any) {
	switch e := e.(type) {
	case constantLoad:
		tx.expression(e.Meta)
		tx.expression(e.overwrite)
	case tupleLoad:
		tx.named("ct", func() {
			tx.uint32(unix.NFTA_CT_KEY, uint32(e.Key))
			tx.uint32(unix.NFTA_CT_DREG, e.Register)
			tx.bytes(unix.NFTA_CT_DIRECTION, []byte{e.tuple})
		})
	case *expr.Meta:
		tx.named("meta", func() {
			tx.uint32(unix.NFTA_META_KEY, uint32(e.Key))
			if e.SourceRegister {
				tx.uint32(unix.NFTA_META_SREG, e.Register)
			} else {
				tx.uint32(unix.NFTA_META_DREG, e.Register)
			}
		})
	case payloadLoad:
		tx.named("payload", func() {
			tx.uint32(unix.NFTA_PAYLOAD_DREG, e.DestRegister)
			tx.uint32(unix.NFTA_PAYLOAD_BASE, uint32(e.Base))
			tx.uint32(unix.NFTA_PAYLOAD_OFFSET, e.Offset)
			tx.uint32(unix.NFTA_PAYLOAD_LEN, e.Len)
		})
	case *expr.Cmp:
		tx.named("cmp", func() {
			tx.uint32(unix.NFTA_CMP_SREG, e.Register)
			tx.uint32(unix.NFTA_CMP_OP, uint32(e.Op))
			tx.value(unix.NFTA_CMP_DATA, e.Data)
		})
	case *expr.Bitwise:
		tx.named("bitwise", func() {
			tx.uint32(unix.NFTA_BITWISE_SREG, e.SourceRegister)
			tx.uint32(unix.NFTA_BITWISE_DREG, e.DestRegister)
			tx.uint32(unix.NFTA_BITWISE_LEN, e.Len)
			tx.value(unix.NFTA_BITWISE_MASK, e.Mask)
			tx.value(unix.NFTA_BITWISE_XOR, e.Xor)
		})
	case *expr.Lookup:
		tx.named("lookup", func() {
			tx.text(unix.NFTA_LOOKUP_SET, e.SetName)
			tx.uint32(unix.NFTA_LOOKUP_SREG, e.SourceRegister)
			if e.IsDestRegSet {
				tx.uint32(unix.NFTA_LOOKUP_DREG, e.DestRegister)
			}
			if e.Invert {
				tx.uint32(unix.NFTA_LOOKUP_FLAGS, unix.NFT_LOOKUP_F_INV)
			}
		})
	case *expr.Verdict:
		tx.named("immediate", func() {
			tx.uint32(unix.NFTA_IMMEDIATE_DREG, unix.NFT_REG_VERDICT)
			tx.nested(unix.NFTA_IMMEDIATE_DATA, func() { tx.verdict(e) })
		})
	default:
		encoded, err := expr.Marshal(byte(tx.table.Family), e)
		tx.check(err)
		tx.bytes(unix.NLA_F_NESTED|unix.NFTA_LIST_ELEM, encoded)
	}
}

// A payloadLoad is a payload expression that only reads.
type payloadLoad struct{ *expr.Payload }

func (b *batch) named(name string, write func()) {
	b.nested(unix.NFTA_LIST_ELEM, func() {
		b.text(unix.NFTA_EXPR_NAME, name)
		b.nested(unix.NFTA_EXPR_DATA, write)
	})
}

func (b *batch) value(kind uint16, value []byte) {
	b.nested(kind, func() { b.bytes(unix.NFTA_DATA_VALUE, value) })
}

func (b *batch) verdict(verdict *expr.Verdict) {
	b.nested(unix.NFTA_DATA_VERDICT, func() {
		b.uint32(unix.NFTA_VERDICT_CODE, uint32(verdict.Kind))
		if verdict.Chain != "" {
			b.text(unix.NFTA_VERDICT_CHAIN, verdict.Chain)
		}
	})
}
