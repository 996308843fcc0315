package verdict

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
)

// InNftables returns what refuses a packet in each hooked chain that skip lets through.
func InNftables(conn *nft.Conn, packet Packet, skip func(table nft.ID, chain string) bool) (refusals []Refusal, err error) {
	err = conn.Do(func(c *nftables.Conn) error {
		for _, family := range []nft.Family{nft.Inet, nft.FamilyOf(packet.family())} {
			chains, err := c.ListChainsOfTableFamily(nftables.TableFamily(family))
			if err != nil {
				return err
			}
			for _, chain := range chains {
				id := nft.ID{Family: family, Name: chain.Table.Name}
				if chain.Type != nftables.ChainTypeFilter || nft.Point(*chain.Hooknum) != packet.Point || skip(id, chain.Name) {
					continue
				}
				w := walk{conn: c, id: id, table: chain.Table, packet: packet}
				var policy *Refusal
				if *chain.Policy == nftables.ChainPolicyDrop {
					policy = &Refusal{Table: "nftables table " + id.String(), Chain: chain.Name}
				}
				if refusal := w.chain(chain.Name).conclude(policy); w.err != nil {
					return fmt.Errorf("read the nftables table %s: %w", id, w.err)
				} else if refusal != nil {
					refusals = append(refusals, *refusal)
				}
			}
		}
		return nil
	})
	return refusals, err
}

// A walk takes a packet through one table, as the kernel's interpreter would.
type walk struct {
	conn   *nftables.Conn
	id     nft.ID
	table  *nftables.Table
	packet Packet
	err    error
}

func (w *walk) chain(name string) (o outcome) {
	rules, err := w.conn.GetRules(w.table, &nftables.Chain{Name: name})
	if err != nil {
		w.err = err
	}
	for _, rule := range rules {
		here := &Refusal{Table: "nftables table " + w.id.String(), Chain: name, Rule: fmt.Sprintf("the rule with handle %d", rule.Handle)}
		m, verdicts := w.rule(rule)
		for _, verdict := range verdicts {
			if !o.add(m, here.String(), w.follow(verdict, here)) {
				return o
			}
		}
	}
	o.returns = true
	return o
}

func (w *walk) follow(verdict expr.Verdict, here *Refusal) outcome {
	switch verdict.Kind {
	case expr.VerdictAccept:
		return outcome{accepts: true}
	case expr.VerdictReturn:
		return outcome{returns: true}
	case expr.VerdictDrop:
		return outcome{refusal: here}
	case expr.VerdictQueue: // A program decides.
		return outcome{accepts: true, refusal: here}
	case expr.VerdictJump:
		return w.chain(verdict.Chain).jumpedTo()
	case expr.VerdictGoto:
		return w.chain(verdict.Chain)
	default:
		return outcome{continues: true}
	}
}

// rule returns whether a rule matches, and if it may, the verdicts that it may give.
func (w *walk) rule(rule *nftables.Rule) (match, []expr.Verdict) {
	var r registers
	m := yes
	for _, e := range rule.Exprs {
		switch e := e.(type) {
		case *expr.Verdict:
			return m, []expr.Verdict{*e}
		case *expr.Reject:
			return m, []expr.Verdict{{Kind: expr.VerdictDrop}}
		case *expr.Queue:
			return m, []expr.Verdict{{Kind: expr.VerdictQueue}}
		case *expr.Target:
			if kind, ends := map[string]expr.VerdictKind{"REJECT": expr.VerdictDrop, "NFQUEUE": expr.VerdictQueue}[e.Name]; ends {
				return m, []expr.Verdict{{Kind: kind}}
			}
		case *expr.Lookup:
			found, elements := w.lookup(e, &r)
			if m = min(m, found.negatedIf(e.Invert)); m != no && e.IsDestRegSet && e.DestRegister == unix.NFT_REG_VERDICT {
				return m, decodeVerdicts(elements)
			}
			if r.forget(); e.IsDestRegSet && found == yes {
				r.store(e.DestRegister, elements[0].Val)
			}
		default:
			m = min(m, w.evaluate(e, &r))
		}
		if m == no {
			break
		}
	}
	return no, nil
}

// evaluate runs an expression that gives no verdict.
func (w *walk) evaluate(e expr.Any, r *registers) match {
	switch e := e.(type) {
	case *expr.Meta:
		if w.packet.marked = w.packet.marked || e.SourceRegister; !e.SourceRegister {
			r.store(e.Register, w.packet.meta(e.Key))
		}
	case *expr.Ct:
		if w.packet.marked = w.packet.marked || e.SourceRegister; !e.SourceRegister {
			r.store(e.Register, w.packet.conntrack(e.Key))
		}
	case *expr.Payload:
		if e.OperationType == expr.PayloadLoad {
			r.store(e.DestRegister, w.packet.payload(e))
		}
	case *expr.Bitwise:
		value := r.load(e.SourceRegister, len(e.Mask))
		for i := range min(len(value), len(e.Xor)) {
			value[i] = value[i]&e.Mask[i] ^ e.Xor[i]
		}
		r.store(e.DestRegister, value)
	case *expr.Cmp:
		if e.Op == expr.CmpOpGte { // nft writes a range as two tests of one value.
			r = new(*r)
		}
		return r.test(e.Register, len(e.Data), func(value []byte) bool { return holds(e.Op, bytes.Compare(value, e.Data)) })
	case *expr.Range:
		return r.test(e.Register, len(e.FromData), func(value []byte) bool { return between(e.FromData, value, e.ToData) == (e.Op == expr.CmpOpEq) })
	case *expr.Limit:
		return matchIf(!e.Over)
	case *expr.Match:
		if e.Name != "comment" {
			return maybe
		}
	case *expr.Objref:
		if e.Type != unix.NFT_OBJECT_COUNTER {
			return maybe
		}
	case *expr.Counter, *expr.Log, *expr.Immediate:
	default:
		r.forget()
		return maybe
	}
	return yes
}

func holds(op expr.CmpOp, order int) bool {
	return map[expr.CmpOp]bool{
		expr.CmpOpEq: order == 0, expr.CmpOpNeq: order != 0,
		expr.CmpOpLt: order < 0, expr.CmpOpLte: order <= 0, expr.CmpOpGt: order > 0, expr.CmpOpGte: order >= 0,
	}[op]
}

func between(low, value, high []byte) bool {
	return bytes.Compare(low, value) <= 0 && bytes.Compare(value, high) <= 0
}

// lookup returns whether a set has the key, and the elements that it may match.
func (w *walk) lookup(e *expr.Lookup, r *registers) (match, []nftables.SetElement) {
	elements, err := w.conn.GetSetElements(&nftables.Set{Table: w.table, Name: e.SetName})
	if err != nil {
		w.err = err
	}
	if len(elements) == 0 {
		return no, nil
	}
	longest := slices.MaxFunc(elements, func(a, b nftables.SetElement) int { return len(a.Key) - len(b.Key) })
	key := r.load(e.SourceRegister, len(longest.Key))
	if key == nil {
		return maybe, elements
	}
	var (
		bound    nftables.SetElement
		catchAll []nftables.SetElement
	)
	byBounds := slices.ContainsFunc(elements, func(element nftables.SetElement) bool { return element.IntervalEnd })
	for _, element := range elements {
		switch {
		case len(element.Key) == 0:
			catchAll = append(catchAll, element)
		case byBounds:
			// The nearest bound below the key decides, and a start beats an end.
			if nearer := bytes.Compare(element.Key, bound.Key); bytes.Compare(element.Key, key) <= 0 && (nearer > 0 || nearer == 0 && !element.IntervalEnd) {
				bound = element
			}
		case bytes.Equal(element.Key, key), len(element.KeyEnd) > 0 && r.within(e.SourceRegister, element.Key, element.KeyEnd):
			return yes, []nftables.SetElement{element}
		}
	}
	if bound.Key != nil && !bound.IntervalEnd {
		return yes, []nftables.SetElement{bound}
	}
	return matchIf(catchAll != nil), catchAll
}

// decodeVerdicts reads a map's verdicts, each of which the library leaves as two attributes.
func decodeVerdicts(elements []nftables.SetElement) (verdicts []expr.Verdict) {
	const code, chain = 4, 12
	for _, element := range elements {
		if attributes := element.Val; len(attributes) >= code+4 {
			verdicts = append(verdicts, expr.Verdict{
				Kind:  expr.VerdictKind(int32(binary.BigEndian.Uint32(attributes[code:]))),
				Chain: unix.ByteSliceToString(attributes[min(chain, len(attributes)):]),
			})
		}
	}
	return verdicts
}
