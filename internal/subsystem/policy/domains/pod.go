package domains

import (
	"fmt"
	"hash/crc32"
	"net/netip"
	"time"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// A pod is a local one that a rule with domainNames selects.
type pod struct {
	id        policy.PodID
	addresses []netip.Addr
	domains   []policy.Domain
	matcher
	grants map[grantKey]grant
	// lastTrim is when grants was last trimmed, and afterTrim how many that left.
	lastTrim  time.Time
	afterTrim int
}

// A grantKey is a domain's tag, with an address that one of its names led to.
type grantKey struct {
	tag  uint32
	addr netip.Addr
}

// A grant lets a pod open connections until it expires, and keep them for as long as the grant is kept.
type grant struct {
	name          string
	made, expires time.Time
}

// maxComment is what nft can load again.
const maxComment = 128

// mark starts the comments of a pod's elements. By it the next agent tells them
// from those of an earlier pod with the same address.
func (p *pod) mark() string { return fmt.Sprintf("%08x ", crc32.ChecksumIEEE([]byte(p.id.UID))) }

// elements yields the kernel's elements for a grant, each with the name of its set.
// One that has expired is in only one of the two.
func (p *pod) elements(key grantKey, g grant, now time.Time, yield func(set string, element nft.Element, expiring bool)) {
	family := subnet.FamilyOf(key.addr)
	for _, own := range p.addresses {
		if subnet.FamilyOf(own) != family {
			continue
		}
		element, comment := nft.Key(nft.Number(key.tag), nft.Addr(own), nft.Addr(key.addr)), p.mark()+g.name
		yield(ruleset.OnceResolvedSet(family), element.Commented(comment[:min(len(comment), maxComment)]), false)
		if g.expires.After(now) {
			yield(ruleset.ResolvedSet(family), element.Expiring(g.expires.Sub(now)), true)
		}
	}
}

// An edit collects changes to the kernel's sets.
type edit struct {
	nft.Edit
	now time.Time
}

func newEdit() *edit { return &edit{now: time.Now()} }

func note(sets *map[string][]nft.Element, set string, element nft.Element) {
	if *sets == nil {
		*sets = map[string][]nft.Element{}
	}
	(*sets)[set] = append((*sets)[set], element)
}

// grant adds a grant, or makes one last longer.
func (e *edit) grant(p *pod, key grantKey, g grant) {
	_, known := p.grants[key]
	p.grants[key] = g
	p.elements(key, g, e.now, func(set string, element nft.Element, expiring bool) {
		if known && expiring {
			note(&e.Replace, set, element)
		} else {
			note(&e.Add, set, element)
		}
	})
}

func (e *edit) revoke(p *pod, key grantKey) {
	// The kernel's clock may be a little behind, so the expiring element goes in any case.
	p.elements(key, grant{expires: e.now.Add(time.Second)}, e.now, func(set string, element nft.Element, _ bool) { note(&e.Remove, set, element) })
	delete(p.grants, key)
}

// apply overlooks that the sets are missing: whenever they are made, they get all the grants.
func (e *edit) apply(conn *nft.Conn) error {
	if len(e.Add)+len(e.Replace)+len(e.Remove) == 0 {
		return nil
	}
	if err := conn.Edit(ruleset.InetTable, e.Edit); err != nil && !nft.IsMissing(err) {
		return fmt.Errorf("write the addresses of domain names to nftables: %w", err)
	}
	return nil
}
