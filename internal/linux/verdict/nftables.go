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
				switch result := w.chain(chain.Name); {
				case w.err != nil:
					return fmt.Errorf("read the nftables table %s: %w", id, w.err)
				case result.refusal != nil:
					refusals = append(refusals, *result.refusal)
				case !result.accepted && *chain.Policy == nftables.ChainPolicyDrop:
					refusals = append(refusals, Refusal{Table: "nftables table " + id.String(), Chain: chain.Name})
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

func (w *walk) chain(name string) outcome {
	rules, err := w.conn.GetRules(w.table, &nftables.Chain{Name: name})
	if err != nil {
		w.err = err
	}
	for _, rule := range rules {
		switch verdict := w.rule(rule); verdict.Kind {
		case expr.VerdictAccept, expr.VerdictReturn:
			return outcome{accepted: verdict.Kind == expr.VerdictAccept}
		case expr.VerdictDrop:
			return outcome{refusal: &Refusal{"nftables table " + w.id.String(), name, fmt.Sprintf("the rule with handle %d", rule.Handle)}}
		case expr.VerdictJump, expr.VerdictGoto:
			if result := w.chain(verdict.Chain); result.final() || verdict.Kind == expr.VerdictGoto {
				return result
			}
		}
	}
	return outcome{}
}

var (
	nextRule = expr.Verdict{Kind: expr.VerdictBreak}
	refuse   = expr.Verdict{Kind: expr.VerdictDrop}
)

func (w *walk) rule(rule *nftables.Rule) expr.Verdict {
	var r registers
	for _, e := range rule.Exprs {
		goesOn := true
		switch e := e.(type) {
		case *expr.Verdict:
			return *e
		case *expr.Reject:
			return refuse
		case *expr.Target:
			if e.Name == "REJECT" {
				return refuse
			}
		case *expr.Match:
			goesOn = e.Name == "comment"
		case *expr.Meta:
			goesOn = e.SourceRegister || r.store(e.Register, w.packet.meta(e.Key))
		case *expr.Ct:
			goesOn = e.SourceRegister || r.store(e.Register, conntrack(e.Key))
		case *expr.Payload:
			goesOn = r.store(e.DestRegister, w.packet.payload(e))
		case *expr.Bitwise:
			masked := slices.Clone(r.load(e.SourceRegister, len(e.Mask)))
			for i := range min(len(masked), len(e.Xor)) {
				masked[i] = masked[i]&e.Mask[i] ^ e.Xor[i]
			}
			goesOn = r.store(e.DestRegister, masked)
		case *expr.Cmp:
			goesOn = holds(e.Op, bytes.Compare(r.load(e.Register, len(e.Data)), e.Data))
		case *expr.Range:
			goesOn = between(e.FromData, r.load(e.Register, len(e.FromData)), e.ToData) == (e.Op == expr.CmpOpEq)
		case *expr.Lookup:
			element, found := w.lookup(e, &r)
			if found && e.IsDestRegSet && e.DestRegister == unix.NFT_REG_VERDICT {
				return decodeVerdict(element.Val)
			}
			goesOn = found != e.Invert && (!e.IsDestRegSet || r.store(e.DestRegister, element.Val))
		case *expr.Limit:
			goesOn = !e.Over
		case *expr.Counter, *expr.Log, *expr.Objref, *expr.Immediate:
		default:
			goesOn = false
		}
		if !goesOn {
			break
		}
	}
	return nextRule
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

func (w *walk) lookup(e *expr.Lookup, r *registers) (match nftables.SetElement, found bool) {
	elements, err := w.conn.GetSetElements(&nftables.Set{Table: w.table, Name: e.SetName})
	if err != nil {
		w.err = err
	}
	byBounds := slices.ContainsFunc(elements, func(element nftables.SetElement) bool { return element.IntervalEnd })
	for _, element := range elements {
		key := r.load(e.SourceRegister, len(element.Key))
		switch {
		case len(element.Key) == 0: // The catch-all.
			match, found = element, true
		case byBounds:
			// The nearest bound below the key decides, and a start beats an end.
			if nearer := bytes.Compare(element.Key, match.Key); bytes.Compare(element.Key, key) <= 0 && (nearer > 0 || nearer == 0 && !element.IntervalEnd) {
				match, found = element, !element.IntervalEnd
			}
		case bytes.Equal(element.Key, key), len(element.KeyEnd) > 0 && r.within(e.SourceRegister, element.Key, element.KeyEnd):
			return element, true
		}
	}
	return match, found
}

// decodeVerdict reads a map's verdict, which the library leaves as two attributes.
func decodeVerdict(attributes []byte) expr.Verdict {
	const code, chain = 4, 12
	if len(attributes) < code+4 {
		return nextRule
	}
	return expr.Verdict{
		Kind:  expr.VerdictKind(int32(binary.BigEndian.Uint32(attributes[code:]))),
		Chain: unix.ByteSliceToString(attributes[min(chain, len(attributes)):]),
	}
}
