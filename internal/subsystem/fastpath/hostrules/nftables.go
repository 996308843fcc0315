package hostrules

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// The nftables library is no use here, since it leaves out the expressions that it does not know.

// attributes holds netlink attributes by type. A list has many of one type.
type attributes map[uint16][][]byte

func parse(data []byte) attributes {
	list, _ := netlink.UnmarshalAttributes(data) // The kernel wrote them.
	found := attributes{}
	for _, a := range list {
		kind := a.Type &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
		found[kind] = append(found[kind], a.Data)
	}
	return found
}

func (a attributes) has(kind uint16) bool { return len(a[kind]) > 0 }

func (a attributes) bytes(kind uint16) []byte {
	if !a.has(kind) {
		return nil
	}
	return a[kind][0]
}

func (a attributes) nested(kind uint16) attributes { return parse(a.bytes(kind)) }
func (a attributes) text(kind uint16) string       { return cString(a.bytes(kind)) }

func (a attributes) number(kind uint16) uint32 {
	if data := a.bytes(kind); len(data) == 4 {
		return binary.BigEndian.Uint32(data)
	}
	return 0
}

type tableID struct {
	family uint8
	name   string
}

var familyNames = map[uint8]string{
	unix.NFPROTO_INET: "inet", unix.NFPROTO_IPV4: "ip", unix.NFPROTO_IPV6: "ip6", unix.NFPROTO_BRIDGE: "bridge", unix.NFPROTO_NETDEV: "netdev",
}

// isKnown is true for the tables of twill and kube-proxy, which judge whole connections.
func (id tableID) isKnown() bool {
	return id.name == "twill" || strings.HasPrefix(id.name, "twill-") || id.name == "kube-proxy" || familyNames[id.family] == ""
}

// ask sends a request whose attributes 1 and 2 are names, and returns the answers. One
// about something that has just been deleted has none.
func (r *Reader) ask(kind uint16, flags netlink.HeaderFlags, family uint8, names ...string) ([]netlink.Message, error) {
	encoder := netlink.NewAttributeEncoder()
	for i, name := range names {
		encoder.String(uint16(i+1), name)
	}
	encoded, err := encoder.Encode()
	if err != nil {
		return nil, err
	}
	answers, err := r.conn.Execute(netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind), Flags: netlink.Request | flags},
		Data:   append([]byte{family, unix.NFNETLINK_V0, 0, 0}, encoded...),
	})
	if errors.Is(err, unix.ENOENT) {
		return nil, nil
	}
	return slices.DeleteFunc(answers, func(m netlink.Message) bool { return len(m.Data) <= 4 }), err
}

func body(m netlink.Message) attributes { return parse(m.Data[4:]) }

// readNftables reads the rules again after any transaction. One that comes in between is found by the next call.
func (r *Reader) readNftables() (changed bool, err error) {
	answers, err := r.ask(unix.NFT_MSG_GETGEN, 0, unix.AF_UNSPEC)
	if err != nil || len(answers) == 0 {
		return false, err
	}
	generation := body(answers[0]).number(unix.NFTA_GEN_ID)
	changed = generation != r.generation
	mustList := generation != r.listedGeneration && !time.Now().Before(r.nextListing)
	if !changed && !mustList {
		return false, nil
	}
	if mustList {
		if err := r.listHooked(); err != nil {
			return true, err
		}
		r.listedGeneration = generation
	}
	var found Findings
	for _, chain := range r.hooked {
		s := search{ports: r.ports, visited: map[visit]bool{}, table: table{
			name:  fmt.Sprintf("nftables table %s %s", familyNames[chain.table.family], chain.table.name),
			rules: func(name string) ([]rule, error) { return r.readChain(chain.table, name) },
		}}
		if err := s.follow(chain.name, scope{}, chain.local); err != nil {
			return true, err
		}
		found.merge(s.found)
	}
	r.generation, r.nftables = generation, found
	return changed, nil
}

type hookedChain struct {
	table tableID
	name  string
	local bool
}

// listHooked has to read every chain, and kube-proxy changes its many all the time. So
// it pauses for a time that grows with their number: a second for 10,000.
func (r *Reader) listHooked() error {
	chains, err := r.ask(unix.NFT_MSG_GETCHAIN, netlink.Dump, unix.AF_UNSPEC)
	if err != nil {
		return err
	}
	const fewChains, pausePerChain = 1000, 100 * time.Microsecond
	if r.hooked = nil; len(chains) > fewChains {
		r.nextListing = time.Now().Add(time.Duration(len(chains)) * pausePerChain)
	}
	for _, message := range chains {
		chain := body(message)
		id := tableID{message.Data[0], chain.text(unix.NFTA_CHAIN_TABLE)}
		// A NAT chain sees only the first packet of a connection.
		if !chain.has(unix.NFTA_CHAIN_HOOK) || chain.text(unix.NFTA_CHAIN_TYPE) == "nat" || id.isKnown() {
			continue
		}
		// A bridge's input and output are on the way between a pod and the node's routing.
		hook := chain.nested(unix.NFTA_CHAIN_HOOK).number(unix.NFTA_HOOK_HOOKNUM)
		local := isLocalHook(hook) && id.family != unix.NFPROTO_BRIDGE && id.family != unix.NFPROTO_NETDEV
		r.hooked = append(r.hooked, hookedChain{id, chain.text(unix.NFTA_CHAIN_NAME), local})
	}
	return nil
}

func (r *Reader) readChain(id tableID, chain string) ([]rule, error) {
	answers, err := r.ask(unix.NFT_MSG_GETRULE, netlink.Dump, id.family, id.name, chain)
	rules := make([]rule, len(answers))
	for i, answer := range answers {
		parser := ruleParser{rule: &rules[i], readSet: func(name string) set {
			found, failure := r.readSet(id, name)
			err = errors.Join(err, failure)
			return found
		}}
		parser.addRule(body(answer).nested(unix.NFTA_RULE_EXPRESSIONS))
	}
	return rules, err
}

// A set is what matters here of one of nftables'.
type set struct {
	// changesItself says that its elements time out, or that packets add them.
	changesItself bool
	// objects is the type of the stateful objects that it maps to, or zero.
	objects uint32
	// expressions holds those that each of its elements has, such as a limit.
	expressions [][]byte
	// elements holds those of a map of verdicts, and of a set that is part of its rule.
	elements []attributes
}

func (r *Reader) readSet(id tableID, name string) (set, error) {
	answers, err := r.ask(unix.NFT_MSG_GETSET, 0, id.family, id.name, name)
	if len(answers) == 0 {
		return set{}, err
	}
	described := body(answers[0])
	flags := described.number(unix.NFTA_SET_FLAGS)
	found := set{changesItself: flags&(unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL) != 0, objects: described.number(unix.NFTA_SET_OBJ_TYPE)}
	found.expressions = slices.Concat(described[setExpression], described.nested(setExpressions)[unix.NFTA_LIST_ELEM])
	if flags&unix.NFT_SET_ANONYMOUS == 0 && described.number(unix.NFTA_SET_DATA_TYPE) != unix.NFT_DATA_VERDICT {
		return found, nil
	}
	answers, err = r.ask(unix.NFT_MSG_GETSETELEM, netlink.Dump, id.family, id.name, name)
	for _, answer := range answers {
		for _, element := range body(answer).nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS)[unix.NFTA_LIST_ELEM] {
			found.elements = append(found.elements, parse(element))
		}
	}
	return found, err
}
