package domains

import (
	"net/netip"
	"slices"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"twill/internal/subsystem/policy"
)

const (
	// maxAliases is more than resolvers follow.
	maxAliases = 16
	maxTTL     = 24 * time.Hour
)

// A question is what an answer must repeat of its query.
type question struct {
	id   uint16
	name string
	kind dnsmessage.Type
}

func canonical(name dnsmessage.Name) string {
	if text, valid := policy.CanonicalName(name.String()); valid {
		return text
	}
	return ""
}

// readQuestion reads the start of a query or of an answer, if that asks for addresses.
func readQuestion(parser *dnsmessage.Parser, message []byte) (header dnsmessage.Header, q question, ok bool) {
	header, err := parser.Start(message)
	if err != nil {
		return header, q, false
	}
	asked, err := parser.Question()
	q = question{header.ID, canonical(asked.Name), asked.Type}
	return header, q, err == nil && q.name != "" && asked.Class == dnsmessage.ClassINET && (q.kind == dnsmessage.TypeA || q.kind == dnsmessage.TypeAAAA)
}

// A resolution is what an answer says of the name that was asked for.
type resolution struct {
	// names has that name, and then each that a CNAME leads to.
	names     []string
	addresses []netip.Addr
	// ttl is the longest of the addresses'.
	ttl time.Duration
}

// readResolution reads on after the question. Records off the chain of CNAMEs don't
// count, and those before a malformed one do, as in a truncated answer.
func readResolution(parser *dnsmessage.Parser, q question) resolution {
	type record struct {
		owner, alias string
		addr         netip.Addr
		ttl          time.Duration
	}
	var records []record
	for err := parser.SkipAllQuestions(); err == nil; {
		var answer dnsmessage.Resource
		if answer, err = parser.Answer(); err != nil {
			break
		}
		r := record{owner: canonical(answer.Header.Name), ttl: min(time.Duration(answer.Header.TTL)*time.Second, maxTTL)}
		switch body := answer.Body.(type) {
		case *dnsmessage.CNAMEResource:
			r.alias = canonical(body.CNAME)
		case *dnsmessage.AResource:
			r.addr = netip.AddrFrom4(body.A)
		case *dnsmessage.AAAAResource:
			r.addr = netip.AddrFrom16(body.AAAA).Unmap()
		}
		records = append(records, r)
	}

	result, name := resolution{names: []string{q.name}}, q.name
	for range maxAliases {
		i := slices.IndexFunc(records, func(r record) bool { return r.owner == name && r.alias != "" })
		if i < 0 {
			break
		}
		name = records[i].alias
		result.names = append(result.names, name)
	}
	for _, r := range records {
		if r.owner == name && r.addr.IsValid() {
			result.addresses, result.ttl = append(result.addresses, r.addr), max(result.ttl, r.ttl)
		}
	}
	return result
}
