package hostrules

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"
)

// From linux/netfilter/nf_tables.h, where x/sys lacks them.
const (
	payloadInnerHeader            = 3
	metaTimeFirst, metaTimeLast   = 30, 32
	setExpression, setExpressions = 17, 18
	dynsetExpressions             = 10
	objectQuota, objectHelper     = 2, 3
	objectLimit, objectTimeouts   = 4, 7
	verdictDrop, verdictAccept    = 0, 1
	transportFlags, transportData = 13, 20
	stateSize, portSize           = 4, 2
	udpData                       = 8
)

// A loaded is what the last expression put in a register.
type loaded int

const (
	loadedOther loaded = iota
	loadedState
	loadedProtocol
	loadedPort
	// loadedReadPort is a port that has been compared once. A range compares it again.
	loadedReadPort
	loadedFlags
)

// A ruleParser reads an nftables rule, an expression at a time.
type ruleParser struct {
	*rule
	readSet func(name string) set

	loaded loaded
	// mask is the one that has been applied to what was loaded, or nil.
	mask []byte
	// unreadPorts counts the ports that were loaded, and not then compared with plain numbers.
	unreadPorts int
}

func (p *ruleParser) addRule(expressions attributes) {
	if p.addAll(expressions); p.unreadPorts > 0 {
		p.lastPort = anyPort
	}
}

// namePort notes what a port is compared with, if that is what was loaded.
func (p *ruleParser) namePort(value []byte) {
	if p.loaded != loadedPort && p.loaded != loadedReadPort || p.mask != nil || len(value) != portSize {
		return
	}
	if p.loaded == loadedPort {
		p.unreadPorts--
	}
	p.loaded, p.lastPort = loadedReadPort, max(p.lastPort, binary.BigEndian.Uint16(value))
}

func (p *ruleParser) addAll(list attributes) {
	for _, expression := range list[unix.NFTA_LIST_ELEM] {
		p.add(parse(expression))
	}
}

func (p *ruleParser) add(expression attributes) {
	data := expression.nested(unix.NFTA_EXPR_DATA)
	switch expression.text(unix.NFTA_EXPR_NAME) {
	case "counter", "log", "last", "byteorder":
	case "meta":
		p.addMeta(data)
	case "ct":
		p.addConntrack(data)
	case "payload":
		p.addPayload(data)
	case "bitwise":
		p.mask = data.nested(unix.NFTA_BITWISE_MASK).bytes(unix.NFTA_DATA_VALUE)
	case "cmp":
		value := data.nested(unix.NFTA_CMP_DATA).bytes(unix.NFTA_DATA_VALUE)
		p.compare(data.number(unix.NFTA_CMP_OP), value)
		p.namePort(value)
	case "range":
		p.conditional = true
		p.namePort(data.nested(unix.NFTA_RANGE_TO_DATA).bytes(unix.NFTA_DATA_VALUE))
	case "lookup":
		p.addLookup(data)
	case "immediate":
		if value := data.nested(unix.NFTA_IMMEDIATE_DATA); value.has(unix.NFTA_DATA_VERDICT) {
			p.final = p.addVerdict(value.nested(unix.NFTA_DATA_VERDICT))
		}
	case "limit":
		p.limited = true
	case "quota":
		p.perPacket = "a quota"
	case "queue":
		p.perPacket = "a queue"
	case "dup":
		p.perPacket = "a mirror"
	case "numgen":
		p.perPacket = "a match by chance"
	case "objref":
		p.addObject(data)
	case "dynset":
		p.conditional = true
		if data.has(unix.NFTA_DYNSET_EXPR) {
			p.add(data.nested(unix.NFTA_DYNSET_EXPR))
		}
		p.addAll(data.nested(dynsetExpressions))
	case "match":
		p.addMatch(data.text(unix.NFTA_MATCH_NAME), uint8(data.number(unix.NFTA_MATCH_REV)), data.bytes(unix.NFTA_MATCH_INFO))
	case "target":
		p.addTarget(data.text(unix.NFTA_TARGET_NAME), data.bytes(unix.NFTA_TARGET_INFO))
	case "reject":
		p.acts, p.final = true, true
	default:
		p.loaded, p.conditional = loadedOther, true
	}
}

// addObject notes a stateful object, which the rule names or picks from a map.
func (p *ruleParser) addObject(data attributes) {
	kind := data.number(unix.NFTA_OBJREF_IMM_TYPE)
	if data.has(unix.NFTA_OBJREF_SET_NAME) {
		kind, p.conditional = p.readSet(data.text(unix.NFTA_OBJREF_SET_NAME)).objects, true
	}
	switch kind {
	case objectLimit:
		p.limited = true
	case objectQuota:
		p.perPacket = "a quota"
	case objectHelper:
		p.attaches = helper
	case objectTimeouts:
		p.timeouts = true
	}
}

func (p *ruleParser) load(what loaded) { p.loaded, p.mask = what, nil }

func (p *ruleParser) addMeta(data attributes) {
	p.load(loadedOther)
	switch key := data.number(unix.NFTA_META_KEY); {
	case data.has(unix.NFTA_META_SREG):
		p.acts = true
	case key == unix.NFT_META_L4PROTO:
		p.load(loadedProtocol)
	case key == unix.NFT_META_LEN:
		p.perPacket = "a match on length"
	case key == unix.NFT_META_PRANDOM:
		p.perPacket = "a match by chance"
	case key >= metaTimeFirst && key <= metaTimeLast:
		p.unannounced = "a match on the time"
	}
}

func (p *ruleParser) addConntrack(data attributes) {
	p.load(loadedOther)
	switch key := data.number(unix.NFTA_CT_KEY); {
	case data.has(unix.NFTA_CT_SREG):
		if p.acts = true; key == unix.NFT_CT_ZONE {
			p.attaches = zone
		}
	case key == unix.NFT_CT_STATE:
		p.load(loadedState)
	case key == unix.NFT_CT_MARK || key == unix.NFT_CT_LABELS:
		p.unannounced = mark
	case key == unix.NFT_CT_PROTO_SRC || key == unix.NFT_CT_PROTO_DST:
		p.unreadPorts++
	case key == unix.NFT_CT_PKTS || key == unix.NFT_CT_BYTES || key == unix.NFT_CT_AVGPKT:
		p.perPacket = "a match on a connection's size"
	}
}

func (p *ruleParser) addPayload(data attributes) {
	p.load(loadedOther)
	type field struct{ base, offset, size uint32 }
	const network, transport = unix.NFT_PAYLOAD_NETWORK_HEADER, unix.NFT_PAYLOAD_TRANSPORT_HEADER
	f := field{data.number(unix.NFTA_PAYLOAD_BASE), data.number(unix.NFTA_PAYLOAD_OFFSET), data.number(unix.NFTA_PAYLOAD_LEN)}
	p.acts = p.acts || data.has(unix.NFTA_PAYLOAD_SREG)
	if f.base == transport && f.offset < 2*portSize && f.offset+f.size > portSize {
		p.unreadPorts++
	}
	switch {
	// The protocol is at 9 in IPv4, and at 6 in IPv6. Nothing reads one byte there in the other.
	case f == field{network, 9, 1} || f == field{network, 6, 1}:
		p.load(loadedProtocol)
	case f == field{transport, 2, 2}:
		p.load(loadedPort)
	case f == field{transport, transportFlags, 1} && p.protocol == unix.IPPROTO_TCP:
		p.load(loadedFlags)
	case f == field{network, 2, 2} || f == field{network, 4, 2} || f == field{transport, 4, 2}:
		p.perPacket = "a match on length"
	case f.base == payloadInnerHeader || f.base == transport && (f.offset >= transportData || f.offset >= udpData && p.protocol != unix.IPPROTO_TCP):
		p.perPacket = "a match on content"
	}
}

func hasEstablished(state []byte) bool {
	return len(state) == stateSize && binary.NativeEndian.Uint32(state)&stateEstablished != 0
}

func (p *ruleParser) compare(operator uint32, value []byte) {
	equal, isZero := operator == unix.NFT_CMP_EQ, !slices.ContainsFunc(value, func(b byte) bool { return b != 0 })
	switch {
	case len(value) == 0 || !equal && operator != unix.NFT_CMP_NEQ:
	case p.loaded == loadedState && p.mask != nil && isZero:
		p.matchState(hasEstablished(p.mask) != equal)
		return
	case p.loaded == loadedState && p.mask == nil:
		p.matchState(hasEstablished(value) == equal)
		return
	case p.loaded == loadedProtocol && equal:
		p.protocol = value[0]
	case p.loaded == loadedPort && equal && p.mask == nil && len(value) == 2:
		p.port = binary.BigEndian.Uint16(value)
	case p.loaded == loadedFlags:
		p.matchFlags(func(flags byte) bool { return p.masked(flags) == value[0] == equal })
	}
	p.conditional = true
}

func (p *ruleParser) masked(value byte) byte {
	if len(p.mask) > 0 {
		return value & p.mask[0]
	}
	return value
}

func (p *ruleParser) addLookup(data attributes) {
	found := p.readSet(data.text(unix.NFTA_LOOKUP_SET))
	if found.changesItself {
		p.unannounced = "a set whose elements come and go by themselves"
	}
	inverted := data.number(unix.NFTA_LOOKUP_FLAGS)&unix.NFT_LOOKUP_F_INV != 0
	if p.loaded == loadedFlags && len(found.elements) > 0 {
		p.matchFlags(func(flags byte) bool {
			return inverted != slices.ContainsFunc(found.elements, func(element attributes) bool { return slices.Equal(keyOf(element), []byte{p.masked(flags)}) })
		})
	}
	// A longer key is a concatenation that only ends in the state.
	byState := p.loaded == loadedState && p.mask == nil && len(found.elements) > 0 && len(keyOf(found.elements[0])) == stateSize
	established := false
	for _, element := range found.elements {
		p.namePort(keyOf(element))
		if byState && !hasEstablished(keyOf(element)) {
			continue
		}
		established = true
		if value := element.nested(unix.NFTA_SET_ELEM_DATA); value.has(unix.NFTA_DATA_VERDICT) {
			p.final = p.addVerdict(value.nested(unix.NFTA_DATA_VERDICT))
		}
	}
	if byState {
		p.matchState(established != inverted)
	} else {
		p.conditional = true
	}
	for _, expression := range found.expressions {
		p.add(parse(expression))
	}
}

func keyOf(element attributes) []byte {
	return element.nested(unix.NFTA_SET_ELEM_KEY).bytes(unix.NFTA_DATA_VALUE)
}

// addVerdict reports whether the verdict ends the chain.
func (p *ruleParser) addVerdict(verdict attributes) (final bool) {
	code := int32(verdict.number(unix.NFTA_VERDICT_CODE))
	if verdict.has(unix.NFTA_VERDICT_CHAIN) {
		p.jumps = append(p.jumps, verdict.text(unix.NFTA_VERDICT_CHAIN))
	}
	p.acts = p.acts || code == verdictDrop || code == verdictAccept || code == unix.NFT_RETURN && p.limited
	return code != unix.NFT_JUMP && code != unix.NFT_CONTINUE
}
