package hostrules

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// A scope is what is known of the packets that get to some point in a ruleset.
type scope struct {
	// opening says that none is a later packet of an established connection.
	opening bool
	// ending says that no such packet gets there but a FIN or a reset.
	ending bool
	// protocol and port are zero for any.
	protocol uint8
	port     uint16
	// limited says that a rate limit has picked them.
	limited bool
}

func (s scope) and(other scope) scope {
	return scope{s.opening || other.opening, s.ending || other.ending, cmp.Or(other.protocol, s.protocol), cmp.Or(other.port, s.port), s.limited || other.limited}
}

// A rule is what matters here of one of nftables' or iptables'.
type rule struct {
	scope
	// conditional says that it does not match every packet of an established connection.
	conditional bool
	// perPacket names what it has that treats one such packet unlike the next.
	perPacket string
	// unannounced names what it has that changes with no event.
	unannounced string
	// attaches names what it gives a conntrack entry: a helper or a zone. Timeouts says that it gives it those.
	attaches string
	timeouts bool
	// lastPort is the highest destination port that it names. It treats all above that alike.
	lastPort uint16
	// tellsEndings says that it treats a FIN or a reset unlike other packets.
	tellsEndings bool
	// acts says that it does more than log, count, return or jump.
	acts bool
	// final says that what it matches goes no further in the chain.
	final bool
	jumps []string
}

const (
	helper = "a conntrack helper"
	zone   = "a conntrack zone"
	mark   = "a use of a connection's mark or label"
)

// anyPort is the lastPort of a rule whose ports are not known.
const anyPort = math.MaxUint16

// matchFlags notes a match on TCP's flags, by trying it on those of an established connection.
func (r *rule) matchFlags(matches func(flags byte) bool) {
	const fin, reset, push, ack = 0x01, 0x04, 0x08, 0x10
	switch plain := matches(ack); {
	case matches(ack|push) != plain:
		r.perPacket = "a match on the flag PSH"
	case slices.ContainsFunc([]byte{ack | fin, ack | push | fin, reset}, func(flags byte) bool { return matches(flags) != plain }):
		r.tellsEndings, r.ending = true, r.ending || !plain
	default:
		r.opening = r.opening || !plain
	}
}

// A table gives the rules of its chains.
type table struct {
	name  string
	rules func(chain string) ([]rule, error)
}

// A search follows the chains of one table from its hooks.
type search struct {
	table
	ports   []uint16
	visited map[visit]bool
	found   Findings
}

type visit struct {
	chain string
	scope
	local bool
}

// isIgnored leaves out kube-proxy's chains, which are many and judge whole connections.
func isIgnored(chain string) bool { return strings.HasPrefix(chain, "KUBE-") }

// follow looks at a chain. Local says that its hook is input or output, where only the tunnel's packets matter.
func (s *search) follow(chain string, within scope, local bool) error {
	if s.visited[visit{chain, within, local}] || isIgnored(chain) {
		return nil
	}
	s.visited[visit{chain, within, local}] = true
	rules, err := s.rules(chain)
	if err != nil {
		return err
	}
	for _, r := range rules {
		matched := within.and(r.scope)
		s.note(chain, r, matched, local)
		for _, target := range r.jumps {
			if err := s.follow(target, matched, local); err != nil {
				return err
			}
		}
		// As after the usual "ct state established accept".
		if r.final && !r.conditional && !r.limited && r.perPacket == "" && r.scope == (scope{}) {
			within.opening = true
		}
	}
	return nil
}

func (s *search) note(chain string, r rule, matched scope, local bool) {
	has := func(what string) string { return fmt.Sprintf("chain %s of %s has %s", chain, s.name, what) }
	if r.attaches != "" && !local {
		s.found.Young = cmp.Or(s.found.Young, has(r.attaches))
	}
	if r.timeouts && !local {
		s.found.Forwarded = cmp.Or(s.found.Forwarded, has("conntrack timeouts of its own"))
	}
	// The tunnel's packets get no replies, so to a rule about its port they are all new.
	opening := matched.opening && (!local || !slices.Contains(s.ports, matched.port))
	if opening || matched.protocol != 0 && matched.protocol != unix.IPPROTO_TCP && matched.protocol != unix.IPPROTO_UDP {
		return
	}
	// Of a short connection, netfilter sees no FIN, and a reset that nobody sent.
	if r.tellsEndings && !local {
		s.found.Young = cmp.Or(s.found.Young, has("a match on how connections end"))
	}
	if matched.ending {
		return
	}
	perPacket := r.perPacket
	if matched.limited && r.acts {
		perPacket = cmp.Or(perPacket, "a rate limit")
	}
	switch {
	case !local:
		if perPacket != "" {
			s.found.Forwarded = cmp.Or(s.found.Forwarded, has(perPacket))
		}
		if matched.protocol != unix.IPPROTO_TCP {
			s.found.LastNamedPort = max(s.found.LastNamedPort, r.lastPort)
		}
		if r.unannounced != "" {
			s.found.Unannounced = cmp.Or(s.found.Unannounced, has(r.unannounced))
		}
	case perPacket != "" && len(s.ports) > 0 && matched.protocol != unix.IPPROTO_TCP && (matched.port == 0 || slices.Contains(s.ports, matched.port)):
		s.found.Tunnelled = cmp.Or(s.found.Tunnelled, has(perPacket))
	}
}
