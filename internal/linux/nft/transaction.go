package nft

import (
	"errors"
	"iter"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"
)

// elementBytes keeps a list of elements within the 64 KiB that a netlink attribute can hold.
const elementBytes = 60 << 10

// pieceSize bounds a piece of a split transaction. While anyone listens for events,
// the kernel takes two pages for each rule or element, and holds them all until the end.
const pieceSize = 500

// Numbers of linux/netfilter/nf_tables.h that x/sys lacks.
const (
	setDescriptionConcat = 2
	setFieldLength       = 1
	setExpression        = 17
)

// A transaction collects changes to one table. They take effect together or not at all.
type transaction struct {
	batch
	// conn only reads.
	conn  *nftables.Conn
	table *nftables.Table
	sets  uint32
	// split, if set, sends what has been collected.
	split func()
	added int
	err   error
}

func (tx *transaction) check(err error) { tx.err = errors.Join(tx.err, err) }

// maySplit notes some rules or ranges, after which a piece may end.
func (tx *transaction) maySplit(added int) (didSplit bool) {
	if tx.added += added; tx.split == nil || tx.added < pieceSize {
		return false
	}
	tx.split()
	tx.added = 0
	return true
}

// start begins a message. Every kind has the table's name as attribute 1.
func (tx *transaction) start(kind, flags uint16) {
	tx.request(kind, flags, Family(tx.table.Family))
	tx.text(unix.NFTA_TABLE_NAME, tx.table.Name)
}

// addTable also wakes a table that another program made dormant.
func (tx *transaction) addTable() {
	tx.start(unix.NFT_MSG_NEWTABLE, unix.NLM_F_CREATE)
	tx.uint32(unix.NFTA_TABLE_FLAGS, 0)
}

// deleteTable succeeds whether or not the table exists.
func (tx *transaction) deleteTable() {
	tx.addTable()
	tx.start(unix.NFT_MSG_DELTABLE, 0)
}

// flushTable removes every rule. It succeeds whether or not the table exists.
func (tx *transaction) flushTable() {
	tx.addTable()
	tx.start(unix.NFT_MSG_DELRULE, 0)
}

// emptyTable leaves a table that holds at most the given chains, without
// rules, the maps among the given sets, without elements, and the given counters.
func (tx *transaction) emptyTable(chains map[string]Chain, sets map[string]*members, counters map[string]int) {
	tx.addTable()
	tables, err := tx.conn.ListTablesOfFamily(tx.table.Family)
	tx.check(err)
	if !slices.ContainsFunc(tables, func(t *nftables.Table) bool { return t.Name == tx.table.Name }) {
		return
	}
	tx.flushTable()

	foundSets, err := tx.conn.GetSets(tx.table)
	tx.check(err)
	for _, set := range foundSets {
		// A packet that is still on its way through the old rules would find a
		// deleted map empty, and finds the new elements in one that is kept.
		if set.IsMap && sets[set.Name] != nil {
			tx.flushSet(set.Name)
		} else if !set.Anonymous {
			tx.deleteSet(set.Name, set.IsMap)
		}
	}
	foundChains, err := tx.conn.ListChainsOfTableFamily(tx.table.Family)
	tx.check(err)
	for _, found := range foundChains {
		if chain, kept := chains[found.Name]; found.Table.Name == tx.table.Name && (!kept || chain.Hook != hookOf(found)) {
			tx.deleteChain(found.Name)
		}
	}
	foundCounters, err := readCounters(tx.conn, tx.table)
	tx.check(err)
	for name := range foundCounters {
		if counters[name] == 0 {
			tx.deleteCounter(name)
		}
	}
}

func hookOf(chain *nftables.Chain) Hook {
	if chain.Hooknum == nil || chain.Priority == nil {
		return Hook{}
	}
	return Hook{chain.Type, Point(*chain.Hooknum), int32(*chain.Priority)}
}

func (tx *transaction) addChain(name string, hook Hook) {
	tx.start(unix.NFT_MSG_NEWCHAIN, unix.NLM_F_CREATE)
	tx.text(unix.NFTA_CHAIN_NAME, name)
	if hook == (Hook{}) {
		return
	}
	tx.nested(unix.NFTA_CHAIN_HOOK, func() {
		tx.uint32(unix.NFTA_HOOK_HOOKNUM, uint32(hook.point))
		tx.uint32(unix.NFTA_HOOK_PRIORITY, uint32(hook.priority))
	})
	tx.uint32(unix.NFTA_CHAIN_POLICY, uint32(nftables.ChainPolicyAccept))
	tx.text(unix.NFTA_CHAIN_TYPE, string(hook.kind))
}

func (tx *transaction) flushChain(name string) {
	tx.start(unix.NFT_MSG_DELRULE, 0)
	tx.text(unix.NFTA_RULE_CHAIN, name)
}

func (tx *transaction) deleteChain(name string) {
	tx.start(unix.NFT_MSG_DELCHAIN, 0)
	tx.text(unix.NFTA_CHAIN_NAME, name)
}

func (tx *transaction) addRules(chain string, rules []Rule) {
	for _, rule := range rules {
		tx.addRule(chain, rule, "")
	}
	// The kernel copies a chain whole whenever it changes, so one is never split.
	tx.maySplit(len(rules))
}

func (tx *transaction) addRule(chain string, rule Rule, comment string) {
	tx.start(unix.NFT_MSG_NEWRULE, unix.NLM_F_CREATE|unix.NLM_F_APPEND)
	tx.text(unix.NFTA_RULE_CHAIN, chain)
	tx.nested(unix.NFTA_RULE_EXPRESSIONS, func() {
		for _, e := range rule.compile(Family(tx.table.Family)) {
			tx.expression(e)
		}
	})
	if comment != "" {
		tx.bytes(unix.NFTA_RULE_USERDATA, userdata.AppendString(nil, userdata.TypeComment, comment))
	}
}

func (tx *transaction) addCounter(name string) {
	tx.counter(unix.NFT_MSG_NEWOBJ, unix.NLM_F_CREATE, name)
	tx.nested(unix.NFTA_OBJ_DATA, func() {})
}

func (tx *transaction) deleteCounter(name string) { tx.counter(unix.NFT_MSG_DELOBJ, 0, name) }

func (tx *transaction) counter(kind, flags uint16, name string) {
	tx.start(kind, flags)
	tx.text(unix.NFTA_OBJ_NAME, name)
	tx.uint32(unix.NFTA_OBJ_TYPE, uint32(nftables.ObjTypeCounter))
}

func (s Set) concatenatesRanges() bool { return s.Interval && len(s.Key.parts) > 1 }

func (s Set) flags() (flags uint32) {
	if s.Interval {
		flags |= unix.NFT_SET_INTERVAL
	}
	if s.concatenatesRanges() {
		flags |= nftables.NFT_SET_CONCAT
	}
	if s.Verdicts {
		flags |= unix.NFT_SET_MAP
	}
	if s.Expires {
		flags |= unix.NFT_SET_TIMEOUT
	}
	if s.Timeout != 0 {
		flags |= unix.NFT_SET_TIMEOUT | unix.NFT_SET_EVAL
	}
	return flags
}

// userData is what nft needs to list the set right. The kernel only stores it.
func (s Set) userData() []byte {
	const hostOrder, networkOrder = 1, 2
	switch first := s.Key.parts[0]; {
	case len(s.Key.parts) == 1 && (first.inHostOrder() || first.datatype == nftables.TypeIFName):
		return userdata.AppendUint32(nil, userdata.NFTNL_UDATA_SET_KEYBYTEORDER, hostOrder)
	case s.Interval:
		return userdata.AppendUint32(nil, userdata.NFTNL_UDATA_SET_KEYBYTEORDER, networkOrder)
	default:
		return nil
	}
}

func (tx *transaction) addSet(name string, set Set) {
	tx.sets++
	key := set.Key.datatype()
	tx.start(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE)
	tx.text(unix.NFTA_SET_NAME, name)
	tx.uint32(unix.NFTA_SET_ID, tx.sets)
	tx.uint32(unix.NFTA_SET_FLAGS, set.flags())
	tx.uint32(unix.NFTA_SET_KEY_TYPE, key.GetNFTMagic())
	tx.uint32(unix.NFTA_SET_KEY_LEN, key.Bytes)
	if set.Verdicts {
		tx.uint32(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT)
	}
	if set.Timeout != 0 {
		tx.uint64(unix.NFTA_SET_TIMEOUT, uint64(set.Timeout.Milliseconds()))
	}
	tx.nested(unix.NFTA_SET_DESC, func() {
		if set.Size != 0 {
			tx.uint32(unix.NFTA_SET_DESC_SIZE, set.Size)
		}
		if set.concatenatesRanges() {
			tx.nested(setDescriptionConcat, func() {
				for _, part := range set.Key.parts {
					tx.nested(unix.NFTA_LIST_ELEM, func() { tx.uint32(setFieldLength, part.datatype.Bytes) })
				}
			})
		}
	})
	if data := set.userData(); data != nil {
		tx.bytes(unix.NFTA_SET_USERDATA, data)
	}
	if set.Counters {
		tx.nested(setExpression, func() { tx.text(unix.NFTA_EXPR_NAME, "counter") })
	}
}

func (tx *transaction) flushSet(name string) {
	tx.start(unix.NFT_MSG_DELSETELEM, 0)
	tx.text(unix.NFTA_SET_ELEM_LIST_SET, name)
}

func (tx *transaction) deleteSet(name string, isMap bool) {
	if isMap {
		// Before Linux 6.4, a deleted map holds on to its chains until the commit.
		tx.flushSet(name)
	}
	tx.start(unix.NFT_MSG_DELSET, 0)
	tx.text(unix.NFTA_SET_NAME, name)
}

func (tx *transaction) addElements(set string, elements iter.Seq[nftables.SetElement]) {
	tx.elements(unix.NFT_MSG_NEWSETELEM, unix.NLM_F_CREATE, set, elements)
}

func (tx *transaction) deleteElements(set string, elements iter.Seq[nftables.SetElement]) {
	tx.elements(unix.NFT_MSG_DELSETELEM, 0, set, elements)
}

func (tx *transaction) elements(kind, flags uint16, set string, elements iter.Seq[nftables.SetElement]) {
	listAt := 0
	for element := range elements {
		if listAt == 0 || len(tx.data)-listAt > elementBytes {
			tx.start(kind, flags)
			tx.text(unix.NFTA_SET_ELEM_LIST_SET, set)
			listAt = tx.open(unix.NLA_F_NESTED | unix.NFTA_SET_ELEM_LIST_ELEMENTS)
		}
		tx.nested(unix.NFTA_LIST_ELEM, func() { tx.element(element) })
		if tx.close(listAt); element.IntervalEnd && tx.maySplit(1) {
			listAt = 0
		}
	}
}

func (tx *transaction) element(element nftables.SetElement) {
	tx.value(unix.NFTA_SET_ELEM_KEY, element.Key)
	if element.KeyEnd != nil {
		tx.value(nftables.NFTA_SET_ELEM_KEY_END, element.KeyEnd)
	}
	if element.IntervalEnd {
		tx.uint32(unix.NFTA_SET_ELEM_FLAGS, unix.NFT_SET_ELEM_INTERVAL_END)
	}
	if element.Timeout != 0 {
		tx.uint64(unix.NFTA_SET_ELEM_TIMEOUT, uint64(element.Timeout.Milliseconds()))
	}
	if element.Comment != "" {
		tx.bytes(unix.NFTA_SET_ELEM_USERDATA, userdata.AppendString(nil, userdata.NFTNL_UDATA_SET_ELEM_COMMENT, element.Comment))
	}
	if verdict := element.VerdictData; verdict != nil {
		tx.nested(unix.NFTA_SET_ELEM_DATA, func() { tx.verdict(verdict) })
	}
}
