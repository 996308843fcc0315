package policy

import (
	"crypto/sha256"
	"encoding/binary"
	"iter"
	"net/netip"
	"slices"
	"strings"
)

// A Domain is an entry of domainNames: a name, or "*." and the end of one.
type Domain string

// CanonicalName returns a name in lower case and without its final dot. It is not
// valid unless it has only the characters that a Domain may have.
func CanonicalName(text string) (name string, valid bool) {
	text = strings.TrimSuffix(text, ".")
	foreign := strings.ContainsFunc(text, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9') && !strings.ContainsRune("-_.", r)
	})
	return strings.ToLower(text), !foreign && !strings.Contains("."+text+".", "..")
}

func parseDomain(text string) (Domain, bool) {
	rest, wildcard := strings.CutPrefix(text, "*.")
	name, valid := CanonicalName(rest)
	if wildcard {
		name = "*." + name
	}
	return Domain(name), valid
}

// Matches reports whether a canonical name is the domain's. A wildcard stands for one or more whole labels.
func (d Domain) Matches(name string) bool {
	if suffix, wildcard := strings.CutPrefix(string(d), "*"); wildcard {
		return strings.HasSuffix(name, suffix)
	}
	return name == string(d)
}

// Tag stands for the domain in the kernel, and stays the same across restarts.
func (d Domain) Tag() uint32 {
	sum := sha256.Sum256([]byte(d))
	return binary.BigEndian.Uint32(sum[:])
}

// Domains returns those that a policy's rules name.
func (p *Policy) Domains() (domains []Domain) {
	if p.Tier == NetworkPolicyTier {
		return nil
	}
	for i := range p.Rules[Egress] {
		domains = append(domains, p.Rules[Egress][i].Domains...)
	}
	return domains
}

// Domains returns, sorted, those that the endpoint's rules name.
func (e *Endpoint) Domains() (domains []Domain) {
	for _, policy := range e.Policies[Egress] {
		domains = append(domains, policy.Domains()...)
	}
	slices.Sort(domains)
	return slices.Compact(domains)
}

// An Answer is an address that the cluster's DNS gave a pod for a name of a domain.
type Answer struct {
	Name string
	Addr netip.Addr
	// Tag is the domain's.
	Tag uint32
}

// SetAnswers says how to find the answers that hold for a local pod's address.
func (c *Cluster) SetAnswers(of func(pod netip.Addr) iter.Seq[Answer]) { c.answers = of }

func (c *Cluster) findAnswer(pod netip.Addr, matches func(Answer) bool) (Answer, bool) {
	if c.answers != nil {
		for answer := range c.answers(pod) {
			if matches(answer) {
				return answer, true
			}
		}
	}
	return Answer{}, false
}

// NameOf returns the allowed name for which a local pod was given an address, or "".
func (c *Cluster) NameOf(pod, addr netip.Addr) string {
	answer, _ := c.findAnswer(pod, func(a Answer) bool { return a.Addr == addr })
	return answer.Name
}

func (c *Cluster) matchesDomain(domain Domain, connection Connection) bool {
	if connection.Name != "" && domain.Matches(connection.Name) {
		return true
	}
	tag := domain.Tag()
	_, found := c.findAnswer(connection.Source, func(a Answer) bool { return a.Tag == tag && a.Addr == connection.Destination })
	return found
}
