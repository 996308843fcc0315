package hostrules

import (
	"encoding/binary"
	"strings"

	"golang.org/x/sys/unix"
)

// The matches and targets of iptables, which both its flavours share.

var perPacketMatches = map[string]string{
	"quota": "a quota", "quota2": "a quota", "nfacct": "a quota", "connbytes": "a match on a connection's size",
	"string": "a match on content", "u32": "a match on content", "bpf": "a match on content", "length": "a match on length",
	"statistic": "a match by chance", "rateest": "a rate limit",
}

var perPacketTargets = map[string]string{"NFQUEUE": "a queue", "QUEUE": "a queue", "TEE": "a mirror", "RATEEST": "a rate limit"}

// The bit of an established connection in conntrack's state, for both iptables and nftables.
const stateEstablished = 1 << 1

func field16(data []byte, offset int) uint16 {
	if offset+2 > len(data) {
		return 0
	}
	return binary.NativeEndian.Uint16(data[offset:])
}

// matchState notes a match on conntrack's state, which takes established packets or not.
func (r *rule) matchState(established bool) { r.opening = r.opening || !established }

// addMatch reads a match's data by the layouts in linux/netfilter/xt_*.h.
func (r *rule) addMatch(name string, revision uint8, data []byte) {
	switch name {
	case "comment":
		return
	case "conntrack":
		const flags, inverted, states, byState, byPorts = 146, 148, 150, 1, 0xf00
		if field16(data, flags)&byPorts != 0 {
			r.lastPort = anyPort
		}
		if revision >= 2 && field16(data, flags)&byState != 0 {
			r.matchState(field16(data, states)&stateEstablished != 0 != (field16(data, inverted)&byState != 0))
			r.conditional = r.conditional || field16(data, flags)&0xff != byState
			return
		}
	case "state":
		if len(data) >= 4 {
			r.matchState(binary.NativeEndian.Uint32(data)&stateEstablished != 0)
			return
		}
	case "tcp", "udp":
		const firstPort, lastPort, flagMask, wantedFlags, invertedPort, invertedFlags = 4, 6, 9, 10, 2, 4
		inverted := map[string]int{"tcp": 11, "udp": 8}[name]
		if len(data) > inverted {
			if field16(data, firstPort) == field16(data, lastPort) && data[inverted]&invertedPort == 0 {
				r.port = field16(data, firstPort)
			}
			last := field16(data, lastPort)
			if last == anyPort {
				last = field16(data, firstPort)
			}
			r.lastPort = max(r.lastPort, last)
			if name == "tcp" {
				r.matchFlags(func(flags byte) bool {
					return flags&data[flagMask] == data[wantedFlags] == (data[inverted]&invertedFlags == 0)
				})
			}
		}
	case "multiport":
		const ports, maxPorts, bySource = 2, 15, 0
		for i := 0; i < maxPorts && len(data) > ports && data[0] != bySource; i++ {
			r.lastPort = max(r.lastPort, field16(data, ports+2*i))
		}
	case "connmark", "connlabel":
		r.unannounced = mark
	case "limit", "hashlimit", "recent":
		r.limited = true
	case "set":
		r.unannounced, r.lastPort = "a match on an ipset", anyPort
	case "time":
		r.unannounced = "a match on the time"
	default:
		if what := perPacketMatches[name]; what != "" {
			r.perPacket = what
		}
	}
	r.conditional = true
}

func (r *rule) addTarget(name string, data []byte) {
	switch name {
	case "LOG", "NFLOG", "TRACE":
		return
	case "CT":
		const zoneNumber, helperName, timeoutName, zoneFromMark = 2, 12, 28, 1 << 4
		if field16(data, helperName) != 0 {
			r.attaches = helper
		} else if field16(data, zoneNumber) != 0 || field16(data, 0)&zoneFromMark != 0 {
			r.attaches = zone
		}
		r.timeouts = field16(data, timeoutName) != 0
	case "CONNMARK":
		r.unannounced = mark
	case "REJECT":
		r.final = true
	default:
		if what := perPacketTargets[name]; what != "" {
			r.perPacket = what
		}
	}
	r.acts = true
}

func cString(data []byte) string {
	text, _, _ := strings.Cut(string(data), "\x00")
	return text
}

func isLocalHook(hook uint32) bool {
	return hook == unix.NF_INET_LOCAL_IN || hook == unix.NF_INET_LOCAL_OUT
}
