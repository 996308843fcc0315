package nft

import (
	"fmt"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Log sends the packet to an NFLOG group. The prefix is twill's own text.
func Log(group uint16, prefix string) Expr {
	return Raw(fmt.Sprintf("log prefix %q group %d", prefix, group),
		&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_PREFIX, Group: group, Data: []byte(prefix)})
}

// A Rate is a token bucket of packets.
type Rate struct {
	PerSecond uint64
	Burst     uint32
	// Over matches the packets past the rate, and not those within it.
	Over bool
}

func (r Rate) String() string {
	return fmt.Sprintf("limit rate %s%d/second burst %d packets", map[bool]string{true: "over "}[r.Over], r.PerSecond, r.Burst)
}

func (r Rate) expr() expr.Any {
	return &expr.Limit{Type: expr.LimitTypePkts, Rate: r.PerSecond, Unit: expr.LimitTimeSecond, Burst: r.Burst, Over: r.Over}
}

func (r Rate) compile(p *program) { p.emit(r.expr()) }

// Limit matches by a Rate of its own for each value of the field, kept in a set that
// has a Timeout. It does not match a new value while the set is full.
func (f Field) Limit(set string, rate Rate) Expr {
	return step{fmt.Sprintf("update @%s { %s %s }", set, f, rate), f, []expr.Any{
		&expr.Dynset{SrcRegKey: register, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE, Exprs: []expr.Any{rate.expr()}},
	}}
}

// Try has the kernel load a rule that nothing runs, and reports whether it has the modules for it.
func (c *Conn) Try(rule Rule) error {
	return c.transact(ID{Family: Inet, Name: "twill-trial"}, func(tx *transaction) {
		tx.addTable()
		tx.addChain("trial", Hook{})
		tx.addRules("trial", []Rule{rule})
		tx.deleteTable()
	})
}
