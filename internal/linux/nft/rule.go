package nft

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/subnet"
)

// A Rule is a row of matches and statements. It ends at the first that fails to match.
type Rule []Expr

// An Expr is a match or a statement. Two that print alike do the same.
type Expr interface {
	fmt.Stringer
	compile(p *program)
}

// Equal reports whether two rules do the same.
func (r Rule) Equal(other Rule) bool {
	return slices.EqualFunc(r, other, func(a, b Expr) bool { return a.String() == b.String() })
}

func (r Rule) String() string {
	texts := make([]string, len(r))
	for i, e := range r {
		texts[i] = e.String()
	}
	return strings.Join(texts, " ")
}

// A program is a rule as the kernel runs it.
type program struct {
	family Family
	// checked says, by IP version, that the rule already matches on it.
	checked [2]bool
	exprs   []expr.Any
}

// register is where every match loads its field.
const register = unix.NFT_REG_1

func (r Rule) compile(family Family) []expr.Any {
	p := program{family: family, exprs: make([]expr.Any, 0, 3*len(r))}
	for _, e := range r {
		e.compile(&p)
	}
	return p.exprs
}

func (p *program) emit(exprs ...expr.Any) { p.exprs = append(p.exprs, exprs...) }

func (p *program) require(version subnet.Family) {
	if p.checked[version] {
		return
	}
	p.checked[version] = true
	if p.family == Bridge {
		EtherType.Is(Port(EtherTypeOf(version))).compile(p)
		return
	}
	p.emit(&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: register},
		&expr.Cmp{Register: register, Data: []byte{byte(FamilyOf(version))}})
}

func (p *program) load(f Field) {
	for _, part := range f.parts {
		if part.needs != nil && !part.checksFamily {
			p.require(*part.needs)
		}
	}
	// The four-byte registers overlay the sixteen-byte ones.
	target, next := uint32(register), uint32(unix.NFT_REG32_00)
	for _, part := range f.parts {
		p.emit(part.load(target))
		next += (part.datatype.Bytes + 3) / 4
		target = next
	}
}

func keepBits(mask []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
}

// A step reads a field, which may be empty, and acts on it.
type step struct {
	text  string
	field Field
	exprs []expr.Any
}

func (s step) String() string { return s.text }

func (s step) compile(p *program) {
	p.load(s.field)
	p.emit(s.exprs...)
}

// Raw returns what the vocabulary lacks. The text must differ whenever the expressions do.
func Raw(text string, exprs ...expr.Any) Expr { return step{text: text, exprs: exprs} }

func (f Field) then(text string, exprs ...expr.Any) Expr {
	return step{f.String() + " " + text, f, exprs}
}

// Is matches a single field against a value, a prefix or a range.
func (f Field) Is(v Value) Expr { return f.compare("", expr.CmpOpEq, v) }

// IsNot is the opposite of Is.
func (f Field) IsNot(v Value) Expr { return f.compare("!= ", expr.CmpOpNeq, v) }

func (f Field) compare(sign string, op expr.CmpOp, v Value) Expr {
	text, cmp := sign+f.parts[0].format(v), &expr.Cmp{Op: op, Register: register, Data: []byte(v.low)}
	if v.low == v.high {
		return f.then(text, cmp)
	}
	if mask, isPrefix := v.mask(); isPrefix && f.parts[0].needs != nil {
		return f.then(text, keepBits(mask), cmp)
	}
	return f.then(text, &expr.Range{Op: op, Register: register, FromData: []byte(v.low), ToData: []byte(v.high)})
}

// Has matches a mark, CtState or CtStatus that has any of the bits.
func (f Field) Has(bits uint32) Expr { return f.test("!=", expr.CmpOpNeq, bits) }

// Lacks is the opposite of Has.
func (f Field) Lacks(bits uint32) Expr { return f.test("==", expr.CmpOpEq, bits) }

func (f Field) test(sign string, op expr.CmpOp, bits uint32) Expr {
	return f.then(fmt.Sprintf("& %s %s 0", f.parts[0].formatBits(bits), sign),
		keepBits(binary.NativeEndian.AppendUint32(nil, bits)), &expr.Cmp{Op: op, Register: register, Data: make([]byte, 4)})
}

// Clear matches bytes of a header that have none of the mask's bits.
func (f Field) Clear(mask ...byte) Expr {
	return f.then(fmt.Sprintf("& %#x == 0", mask), keepBits(mask), &expr.Cmp{Register: register, Data: make([]byte, len(mask))})
}

// AnyOf matches an address that has any of the mask's bits.
func (f Field) AnyOf(mask ...byte) Expr {
	zero := make([]byte, len(mask))
	return f.then(fmt.Sprintf("& %s != %s", f.parts[0].formatConstant(mask), f.parts[0].formatConstant(zero)),
		keepBits(mask), &expr.Cmp{Op: expr.CmpOpNeq, Register: register, Data: zero})
}

// In matches if the set holds the field.
func (f Field) In(set string) Expr {
	return f.then("@"+set, &expr.Lookup{SourceRegister: register, SetName: set})
}

// NotIn is the opposite of In.
func (f Field) NotIn(set string) Expr {
	return f.then("!= @"+set, &expr.Lookup{SourceRegister: register, SetName: set, Invert: true})
}

// Map takes the verdict that a verdict map holds for the field, if any.
func (f Field) Map(set string) Expr {
	return f.then("vmap @"+set, &expr.Lookup{SourceRegister: register, SetName: set, IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT})
}

// Record puts the field in a set that has a Timeout. The rule ends there if the set is full.
func (f Field) Record(set string) Expr {
	return step{fmt.Sprintf("update @%s { %s }", set, f), f,
		[]expr.Any{&expr.Dynset{SrcRegKey: register, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE}}}
}

// IsFamily matches the packets of one IP version.
func IsFamily(family subnet.Family) Expr { return familyMatch(family) }

type familyMatch subnet.Family

func (m familyMatch) String() string     { return "meta nfproto " + [...]string{"ipv4", "ipv6"}[m] }
func (m familyMatch) compile(p *program) { p.require(subnet.Family(m)) }

// Counter counts the packets that reach it, until its chain changes.
var Counter = Raw("counter", &expr.Counter{})

// Count counts in the table's counter of that name, which keeps its value
// through changes and restarts. Conn.Counters reads it.
func Count(name string) Expr { return namedCounter(name) }

type namedCounter string

func (c namedCounter) String() string { return fmt.Sprintf("counter name %q", string(c)) }

func (c namedCounter) compile(p *program) {
	p.emit(&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: string(c)})
}

// Masquerade gives a connection the address of the interface that it leaves by.
func Masquerade(randomPorts bool) Expr {
	if randomPorts {
		return Raw("masquerade fully-random", &expr.Masq{FullyRandom: true})
	}
	return Raw("masquerade", &expr.Masq{})
}

// KeepSource translates a connection's source to itself, so that no later NAT
// hook is asked.
func KeepSource(family subnet.Family) Expr {
	source := Source(family)
	return step{fmt.Sprintf("snat %s to %s", [...]string{"ip", "ip6"}[family], source), source,
		[]expr.Any{&expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(FamilyOf(family)), RegAddrMin: register}}}
}

// A Verdict ends a rule, or is what a verdict map leads to. It is comparable.
type Verdict struct {
	word  string
	kind  expr.VerdictKind
	chain string
}

// The verdicts that name no chain. Accept ends this hook's chain only: other
// hooks still see the packet.
var (
	Accept = Verdict{word: "accept", kind: expr.VerdictAccept}
	Drop   = Verdict{word: "drop", kind: expr.VerdictDrop}
	Return = Verdict{word: "return", kind: expr.VerdictReturn}
)

// Jump runs another chain, and goes on with the next rule unless that decides.
func Jump(chain string) Verdict { return Verdict{"jump", expr.VerdictJump, chain} }

// Goto runs another chain in place of the rest of this one.
func Goto(chain string) Verdict { return Verdict{"goto", expr.VerdictGoto, chain} }

func (v Verdict) String() string      { return strings.TrimSpace(v.word + " " + v.chain) }
func (v Verdict) compile(p *program)  { p.emit(v.expr()) }
func (v Verdict) expr() *expr.Verdict { return &expr.Verdict{Kind: v.kind, Chain: v.chain} }
