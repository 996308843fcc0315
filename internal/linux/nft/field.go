package nft

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

// A Field is something that can be read off a packet, or several in a row.
type Field struct{ parts []part }

type part struct {
	text     string
	datatype nftables.SetDatatype
	// needs is the IP version that a packet must have for the field to exist, if any.
	needs *subnet.Family
	// checksFamily says that reading it fails in the other version, so that no match on that is needed.
	checksFamily bool
	// offset is where such a field is in the IP header.
	offset uint32
	load   func(register uint32) expr.Any
}

// The fields that are the same in both IP versions. A rule that reads the
// transport header must match the Protocol too, unless its key holds it.
var (
	Protocol   = meta("meta l4proto", nftables.TypeInetProto, expr.MetaKeyL4PROTO)
	SourcePort = payload("th sport", nftables.TypeInetService, expr.PayloadBaseTransportHeader, 0)
	DestPort   = payload("th dport", nftables.TypeInetService, expr.PayloadBaseTransportHeader, 2)
	InName     = meta("iifname", nftables.TypeIFName, expr.MetaKeyIIFNAME)
	OutName    = meta("oifname", nftables.TypeIFName, expr.MetaKeyOIFNAME)
	InIndex    = meta("iif", nftables.TypeIFIndex, expr.MetaKeyIIF)
	OutIndex   = meta("oif", nftables.TypeIFIndex, expr.MetaKeyOIF)
	Mark       = meta("meta mark", nftables.TypeMark, expr.MetaKeyMARK)
	Priority   = meta("meta priority", nftables.TypeClassID, expr.MetaKeyPRIORITY)
	EtherType  = meta("meta protocol", nftables.TypeEtherType, expr.MetaKeyPROTOCOL)
	SourceMAC  = payload("ether saddr", nftables.TypeEtherAddr, expr.PayloadBaseLLHeader, 6)
	DestMAC    = payload("ether daddr", nftables.TypeEtherAddr, expr.PayloadBaseLLHeader, 0)
	CtState    = conntrack("ct state", nftables.TypeCTState, expr.CtKeySTATE)
	CtStatus   = conntrack("ct status", nftables.TypeCTStatus, expr.CtKeySTATUS)
	// CtOriginalDestPort is the port that a connection was sent to, before any NAT.
	CtOriginalDestPort = conntrack("ct original proto-dst", nftables.TypeInetService, expr.CtKeyPROTODST)
	// CtDirection is Reply for a packet from a connection's server.
	CtDirection = conntrack("ct direction", nftables.TypeCTDir, expr.CtKeyDIRECTION)
	// SourceType and DestType are Local for the node's own addresses. Each costs a route lookup.
	SourceType = addressType("fib saddr type", true)
	DestType   = addressType("fib daddr type", false)
)

// Values for CtDirection, and for SourceType and DestType.
var (
	Reply = Bytes(1)
	Local = Number(unix.RTN_LOCAL)
)

// The bits of CtState.
const (
	Invalid     = expr.CtStateBitINVALID
	Established = expr.CtStateBitESTABLISHED
	Related     = expr.CtStateBitRELATED
	New         = expr.CtStateBitNEW
	Untracked   = expr.CtStateBitUNTRACKED
)

// The bits of CtStatus.
const (
	// Confirmed says that a connection's first packet has passed every hook.
	Confirmed        uint32 = 1 << 3
	SourceTranslated uint32 = 1 << 4
	DestTranslated   uint32 = 1 << 5
)

// Source returns the source address. A rule with it matches that family only.
func Source(family subnet.Family) Field { return address(family, "saddr", [...]uint32{12, 8}) }

// Dest returns the destination address. A rule with it matches that family only.
func Dest(family subnet.Family) Field { return address(family, "daddr", [...]uint32{16, 24}) }

// Unchecked returns the field without its match on the family. A packet of
// another kind then gives whatever it has in that place.
func (f Field) Unchecked() Field {
	parts := slices.Clone(f.parts)
	for i, p := range parts {
		if p.needs != nil {
			parts[i] = Network(p.offset, p.datatype.Bytes).parts[0]
		}
	}
	return Field{parts}
}

// Transport returns bytes counted from the start of the transport header.
func Transport(offset, size uint32) Field {
	return raw("th", expr.PayloadBaseTransportHeader, offset, size)
}

// Network returns bytes counted from the start of the network header, such as ARP's.
func Network(offset, size uint32) Field {
	return raw("nh", expr.PayloadBaseNetworkHeader, offset, size)
}

// Link returns bytes of the Ethernet header as it was sent, VLAN tag and all.
func Link(offset, size uint32) Field { return raw("ll", expr.PayloadBaseLLHeader, offset, size) }

// Concat joins up to five fields into the key of a set.
func Concat(fields ...Field) Field {
	var joined Field
	for _, field := range fields {
		joined.parts = append(joined.parts, field.parts...)
	}
	return joined
}

func newField(text string, datatype nftables.SetDatatype, load func(register uint32) expr.Any) Field {
	return Field{[]part{{text: text, datatype: datatype, load: load}}}
}

func meta(text string, datatype nftables.SetDatatype, key expr.MetaKey) Field {
	return newField(text, datatype, func(register uint32) expr.Any { return &expr.Meta{Key: key, Register: register} })
}

func conntrack(text string, datatype nftables.SetDatatype, key expr.CtKey) Field {
	return newField(text, datatype, func(register uint32) expr.Any { return &expr.Ct{Key: key, Register: register} })
}

func payload(text string, datatype nftables.SetDatatype, base expr.PayloadBase, offset uint32) Field {
	return newField(text, datatype, func(register uint32) expr.Any {
		return payloadLoad{&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: datatype.Bytes}}
	})
}

func raw(header string, base expr.PayloadBase, offset, size uint32) Field {
	datatype := nftables.TypeInteger
	datatype.Bytes = size
	return payload(fmt.Sprintf("@%s,%d,%d", header, 8*offset, 8*size), datatype, base, offset)
}

func address(family subnet.Family, name string, offsets [2]uint32) Field {
	datatype := [...]nftables.SetDatatype{nftables.TypeIPAddr, nftables.TypeIP6Addr}[family]
	field := payload([...]string{"ip ", "ip6 "}[family]+name, datatype, expr.PayloadBaseNetworkHeader, offsets[family])
	field.parts[0].needs, field.parts[0].offset = &family, offsets[family]
	return field
}

func addressType(text string, ofSource bool) Field {
	return newField(text, nftables.TypeFIBAddr, func(register uint32) expr.Any {
		return &expr.Fib{Register: register, FlagSADDR: ofSource, FlagDADDR: !ofSource, ResultADDRTYPE: true}
	})
}

func (f Field) String() string {
	texts := make([]string, len(f.parts))
	for i, part := range f.parts {
		texts[i] = part.text
	}
	return strings.Join(texts, " . ")
}

func (f Field) datatype() nftables.SetDatatype {
	if len(f.parts) == 1 {
		return f.parts[0].datatype
	}
	datatypes := make([]nftables.SetDatatype, len(f.parts))
	for i, part := range f.parts {
		datatypes[i] = part.datatype
	}
	return nftables.MustConcatSetType(datatypes...)
}

// inHostOrder reports whether the kernel holds the part as a native integer.
func (p part) inHostOrder() bool {
	switch p.datatype {
	case nftables.TypeMark, nftables.TypeClassID, nftables.TypeIFIndex, nftables.TypeFIBAddr:
		return true
	default:
		return false
	}
}
