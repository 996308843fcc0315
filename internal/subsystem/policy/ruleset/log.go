package ruleset

import (
	"strings"
	"time"

	"twill/internal/linux/nft"
	"twill/internal/subsystem/policy"
)

// LogGroup is the NFLOG group of denied packets. ParseLogPrefix reads their prefix.
const LogGroup = 116

// ParseLogPrefix returns the direction that denied a packet, and whether it was a reply.
func ParseLogPrefix(prefix string) (direction policy.Direction, isReply bool) {
	if strings.HasPrefix(prefix, policy.Egress.String()) {
		direction = policy.Egress
	}
	return direction, prefix == reply.name(direction)
}

// A busy connection can't use up its sender's share of the log, nor a busy sender the node's.
var (
	pastConnectionRate = nft.Rate{PerSecond: 1, Burst: 60, Over: true}
	sourceRate         = nft.Rate{PerSecond: 100, Burst: 1000}
	nodeRate           = nft.Rate{PerSecond: 2000, Burst: 4000}
)

const (
	rateMemory = time.Minute
	mostRates  = 8192
)

// TryLog reports whether the kernel can run the rules that a Plan with Logged has.
func TryLog(conn *nft.Conn) error { return conn.Try(nft.Rule{nodeRate, nft.Log(LogGroup, "trial")}) }

// logChain returns a chain that logs a share of the packets that a direction denies.
func (b *builder) logChain(direction policy.Direction, v view) (name string) {
	name = "log-" + v.name(direction)
	for _, family := range b.families {
		connections, sources := inFamily("logged-connections", family), inFamily("logged-sources", family)
		connection := nft.Concat(nft.Source(family), nft.Dest(family), nft.Protocol, nft.DestPort)
		b.Sets[connections] = nft.Set{Key: connection, Timeout: rateMemory, Size: mostRates}
		b.Sets[sources] = nft.Set{Key: nft.Source(family), Timeout: rateMemory, Size: mostRates}
		// If a scan has filled the first set, the others' connections go on to the second.
		b.rule(name, connection.Limit(connections, pastConnectionRate), nft.Return)
		b.rule(name, nft.Source(family).Limit(sources, sourceRate), nodeRate, nft.Log(LogGroup, v.name(direction)))
	}
	return name
}
