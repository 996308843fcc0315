package bgp

import (
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	packet "github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"twill/subnet"
)

const (
	maxRouters     = 64
	maxCommunities = 64
	// maxRestartTime is what the capability's twelve bits hold.
	maxRestartTime = 4095
)

// options holds the keys under Backend. Times are in seconds.
type options struct {
	peering
	communities           communities
	passwordFile          string
	holdTime, restartTime int
}

// A peering is the part of the options that a node's annotation can replace.
type peering struct {
	asn     uint32
	routers []router
}

// A router is one entry of Peers. Elsewhere in twill a peer is another node.
type router struct {
	address netip.Addr
	asn     uint32
}

type communities struct {
	standard []uint32
	large    []*packet.LargeCommunity
}

func readOptions(keys *subnet.Keys) options {
	o := options{
		peering:     peering{}.overriddenBy(keys),
		communities: readCommunities(keys),
		holdTime:    keys.Int("HoldTime", 30, 3, math.MaxUint16),
		restartTime: keys.Int("RestartTime", 120, 1, maxRestartTime),
	}
	subnet.Get(keys, "PasswordFile", &o.passwordFile)
	return o
}

// overriddenBy returns p with whichever of ASN and Peers the keys give.
func (p peering) overriddenBy(keys *subnet.Keys) peering {
	readASN(keys, &p.asn)
	var entries []json.RawMessage
	if !subnet.Get(keys, "Peers", &entries) {
		return p
	}
	if len(entries) > maxRouters {
		keys.Fail("Peers", "more than %d routers; peer with route reflectors instead", maxRouters)
		return p
	}
	p.routers = nil
	for i, text := range entries {
		entry := keys.Nested(fmt.Sprintf("Peers[%d]", i), text)
		r := readRouter(entry)
		if slices.ContainsFunc(p.routers, func(other router) bool { return other.address == r.address }) {
			entry.Fail("Address", "%s is listed twice; keep one", r.address)
		}
		p.routers = append(p.routers, r)
	}
	return p
}

func readRouter(keys *subnet.Keys) router {
	var r router
	subnet.Get(keys, "Address", &r.address)
	if r.address = r.address.Unmap(); !r.address.IsGlobalUnicast() || r.address.Zone() != "" {
		keys.Fail("Address", `want the router's address, such as "192.0.2.1", and not a link-local one`)
	}
	if !readASN(keys, &r.asn) {
		keys.Fail("ASN", "missing; give the router's AS number, which for iBGP is the node's")
	}
	return r
}

func readASN(keys *subnet.Keys, asn *uint32) bool {
	given := subnet.Get(keys, "ASN", asn)
	if given && (*asn == 0 || *asn == packet.AS_TRANS) {
		keys.Fail("ASN", "%d is reserved; the private AS numbers are 64512 to 65534, and 4200000000 to 4294967294", *asn)
	}
	return given
}

func readCommunities(keys *subnet.Keys) communities {
	var (
		texts []string
		c     communities
	)
	subnet.Get(keys, "Communities", &texts)
	if len(texts) > maxCommunities {
		keys.Fail("Communities", "more than %d; list fewer", maxCommunities)
		return c
	}
	for _, text := range texts {
		if !c.add(strings.ToLower(strings.TrimSpace(text))) {
			keys.Fail("Communities", `%.40q is not a community; write it like "64512:100", "4200000000:1:2" or "no-export"`, text)
		}
	}
	return c
}

// add reports whether text is a well-known, standard or large community.
func (c *communities) add(text string) bool {
	if known, found := packet.WellKnownCommunityValueMap[text]; found {
		c.standard = append(c.standard, uint32(known))
		return true
	}
	if large, err := packet.ParseLargeCommunity(text); err == nil {
		c.large = append(c.large, large)
		return true
	}
	first, second, _ := strings.Cut(text, ":")
	high, highErr := strconv.ParseUint(first, 10, 16)
	low, lowErr := strconv.ParseUint(second, 10, 16)
	if highErr != nil || lowErr != nil {
		return false
	}
	c.standard = append(c.standard, uint32(high<<16|low))
	return true
}
