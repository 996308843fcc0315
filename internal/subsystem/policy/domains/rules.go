package domains

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"twill/internal/linux/nft"
	"twill/internal/linux/priority"
	"twill/subnet"
)

// Table has the rules that queue DNS. What its answers allow is in policy's table.
var Table = nft.ID{Family: nft.Inet, Name: "twill-dns"}

const (
	// queueNumber is "tw" in ASCII.
	queueNumber = 0x7477
	dnsPort     = 53
	// markSlowPath keeps a packet's connection off the fast path, which would bypass the queue.
	markSlowPath = 0x400
)

// nodeLocalAddress is where NodeLocal DNSCache's own manifest has it listen.
var nodeLocalAddress = netip.MustParseAddr("169.254.20.10")

// A resolver is an address that pods send their queries to.
type resolver struct {
	addr netip.Addr
	// ifLocal says that it counts only while the node itself has the address.
	ifLocal bool
}

// rules queues the pods' queries as they were sent, and the answers as they will
// arrive, so that both have the address of the resolver's Service.
func rules(pods []netip.Addr, resolvers []resolver, queue nft.Expr) nft.Ruleset {
	if len(pods) == 0 {
		return nft.Ruleset{}
	}
	queries := nft.Chain{Hook: nft.Filter(nft.Prerouting, priority.DNSQueries)}
	answers := nft.Chain{Hook: nft.Filter(nft.Postrouting, priority.DNSAnswers)}
	sets, toQueue := map[string]nft.Set{}, nft.Goto("to-agent")
	podSet := func(family subnet.Family) string { return [...]string{"pods-v4", "pods-v6"}[family] }
	for _, family := range subnet.Families {
		set := nft.Set{Key: nft.Source(family)}
		for _, addr := range pods {
			if subnet.FamilyOf(addr) == family {
				set.Elements = append(set.Elements, nft.Key(nft.Addr(addr)))
			}
		}
		sets[podSet(family)] = set
	}
	for _, r := range resolvers {
		family := subnet.FamilyOf(r.addr)
		query := nft.Rule{nft.Dest(family).Is(nft.Addr(r.addr)), nft.DestPort.Is(nft.Port(dnsPort)), nft.Source(family).In(podSet(family))}
		if r.ifLocal {
			query = append(query, nft.DestType.Is(nft.Local))
		}
		queries.Rules = append(queries.Rules, append(query, toQueue))

		answer := nft.Rule{nft.Source(family).Is(nft.Addr(r.addr)), nft.SourcePort.Is(nft.Port(dnsPort)), nft.Dest(family).In(podSet(family))}
		answers.Rules = append(answers.Rules,
			slices.Concat(answer, nft.Rule{nft.CtDirection.Is(nft.Reply), toQueue}),
			// NodeLocal DNSCache keeps its packets from conntrack.
			slices.Concat(answer, nft.Rule{nft.CtState.Has(nft.Untracked), nft.SourceType.Is(nft.Local), toQueue}))
	}
	var toAgent nft.Chain
	for _, protocol := range []uint8{unix.IPPROTO_UDP, unix.IPPROTO_TCP} {
		toAgent.Rules = append(toAgent.Rules, nft.Rule{nft.Protocol.Is(nft.Proto(protocol)), nft.SetMarkBits(markSlowPath), queue})
	}
	return nft.Ruleset{Sets: sets, Chains: map[string]nft.Chain{"queries": queries, "answers": answers, "to-agent": toAgent}}
}
