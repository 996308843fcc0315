package policy_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// A probe is the first packet of a connection. It is made by hand, which works
// where the kernel has no SCTP, and it ends with a number that its receiver notes.
type probe struct {
	name    string
	send    func(id uint32) error
	allowed bool
}

var (
	protocols = []policy.Protocol{policy.TCP, policy.UDP, policy.SCTP}
	lastProbe atomic.Uint32
)

// probePort is one that nothing listens on.
const probePort = 8080

// newID returns a number that no answer to a probe ends with.
func newID() uint32 { return 0x7e000001 + 2*lastProbe.Add(1) }

// segment returns a TCP SYN, a UDP datagram or an SCTP INIT.
func segment(protocol policy.Protocol, from netip.Addr, to netip.AddrPort, id uint32) []byte {
	be := binary.BigEndian
	packet := be.AppendUint16(be.AppendUint16(nil, uint16(10000+id/2%20000)), to.Port())
	checksumAt := 6
	switch protocol {
	case policy.SCTP:
		packet = append(packet, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 0, 0xff, 0xff, 0, 1, 0, 1)
		packet = be.AppendUint32(packet, id)
		binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
		return packet
	case policy.TCP:
		packet, checksumAt = append(packet, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x02, 0xff, 0xff, 0, 0, 0, 0), 16
	default:
		packet = append(packet, 0, 12, 0, 0)
	}
	packet = be.AppendUint32(packet, id)
	pseudoHeader := slices.Concat(from.AsSlice(), to.Addr().AsSlice(), []byte{0, byte(protocol), 0, byte(len(packet))})
	be.PutUint16(packet[checksumAt:], checksum(append(pseudoHeader, packet...)))
	return packet
}

func checksum(data []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(data, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
	}
	return 0xffff - uint16(sum%0xffff)
}

type socketKey struct {
	host     *lab.Host
	family   lab.Family
	protocol policy.Protocol
}

// arrivals holds the raw sockets of a site's hosts, and the probes that they
// received. The test reads them itself: a reader that lagged behind on a busy
// machine would make a probe look dropped.
type arrivals struct {
	sockets  map[socketKey]int
	received map[uint32]bool
}

func (s *site) listen(host *lab.Host) {
	if s.arrivals.sockets == nil {
		s.arrivals.sockets = map[socketKey]int{}
	}
	host.Must(func() error {
		for _, family := range subnet.Families {
			for _, protocol := range protocols {
				socket, err := unix.Socket([...]int{unix.AF_INET, unix.AF_INET6}[family], unix.SOCK_RAW|unix.SOCK_CLOEXEC, int(protocol))
				if err != nil {
					return err
				}
				s.t.Cleanup(func() { _ = unix.Close(socket) })
				s.arrivals.sockets[socketKey{host, family, protocol}] = socket
			}
		}
		return nil
	})
}

// collect empties every socket into received.
func (a *arrivals) collect() {
	// Anything longer is a tunnel's packet, which ends with the probe that it carries.
	const longestProbe = 32
	packet := make([]byte, 1500)
	for key, socket := range a.sockets {
		header := [...]int{lab.IPv4: 20, lab.IPv6: 0}[key.family]
		for {
			n, _, err := unix.Recvfrom(socket, packet, unix.MSG_DONTWAIT)
			if err != nil {
				break
			}
			if header+4 <= n && n <= header+longestProbe {
				a.received[binary.BigEndian.Uint32(packet[n-4:])] = true
			}
		}
	}
}

func (s *site) probe(from *lab.Host, to netip.AddrPort, protocol policy.Protocol, allowed bool) probe {
	family := subnet.FamilyOf(to.Addr())
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.Addr().As16()}
	if family == lab.IPv4 {
		address = &unix.SockaddrInet4{Addr: to.Addr().As4()}
	}
	socket := s.arrivals.sockets[socketKey{from, family, protocol}]
	return probe{fmt.Sprintf("%s from %s (%s) to %s", protocol, from, from.IP(family), to), func(id uint32) error {
		return unix.Sendto(socket, segment(protocol, from.IP(family), to, id), 0, address)
	}, allowed}
}

// toAddress returns a TCP and a UDP probe.
func (s *site) toAddress(from *lab.Host, to netip.AddrPort, allowed bool) []probe {
	return []probe{s.probe(from, to, policy.TCP, allowed), s.probe(from, to, policy.UDP, allowed)}
}

func (s *site) between(from, to *lab.Host, allowed bool) (probes []probe) {
	for _, family := range s.Options.Families {
		probes = append(probes, s.toAddress(from, netip.AddrPortFrom(to.IP(family), probePort), allowed)...)
	}
	return probes
}

func (s *site) allowed(from, to *lab.Pod) []probe { return s.between(from.Host, to.Host, true) }
func (s *site) denied(from, to *lab.Pod) []probe  { return s.between(from.Host, to.Host, false) }

// dropped counts the packets that policy has dropped on all nodes.
func (s *site) dropped() (sum uint64) {
	for _, conn := range s.nftables {
		drops, err := ruleset.ReadTotal(conn)
		s.must(err)
		sum += drops.Ingress + drops.Egress + drops.Forged
	}
	return sum
}

// moment is how long a round waits for probes that neither arrive nor are counted.
const moment = 200 * time.Millisecond

// A round is how some probes fared.
type round struct {
	// leaked and lost name the probes that arrived, or didn't, against the policies.
	leaked, lost []string
	// uncounted is how many neither arrived nor were counted as dropped.
	uncounted int
}

// try sends each probe once, and waits a moment for every one to arrive or be counted.
func (s *site) try(probes []probe) round {
	s.t.Helper()
	s.arrivals.received = map[uint32]bool{}
	s.arrivals.collect() // Other traffic may have filled the sockets.
	before, ids := s.dropped(), make([]uint32, len(probes))
	for i, p := range probes {
		ids[i] = newID()
		if err := p.send(ids[i]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return round{lost: []string{fmt.Sprintf("%s (%v)", p.name, err)}}
		}
	}
	for deadline := time.Now().Add(moment); ; time.Sleep(moment / 10) {
		late := time.Now().After(deadline)
		r := round{uncounted: len(probes) - int(s.dropped()-before)}
		s.arrivals.collect()
		for i, p := range probes {
			arrived := s.arrivals.received[ids[i]]
			if arrived {
				r.uncounted--
			}
			if arrived && !p.allowed {
				r.leaked = append(r.leaked, p.name)
			} else if !arrived && p.allowed {
				r.lost = append(r.lost, p.name)
			}
		}
		if r.uncounted <= 0 || late {
			return r
		}
	}
}

// eventually waits for a round in which every probe fares as it should. Silence
// is not enough for one that is denied: the kernel must have counted it.
func (s *site) eventually(probes ...[]probe) {
	s.t.Helper()
	lab.Eventually(s.t, func() error {
		if r := s.try(slices.Concat(probes...)); len(r.leaked)+len(r.lost) > 0 || r.uncounted != 0 {
			return fmt.Errorf("leaked: %q, lost: %q, not accounted for: %d", r.leaked, r.lost, r.uncounted)
		}
		return nil
	})
}

// already waits for the allowed probes to arrive. No denied one may ever do so.
func (s *site) already(probes ...[]probe) {
	s.t.Helper()
	lab.Eventually(s.t, func() error {
		s.t.Helper()
		r := s.try(slices.Concat(probes...))
		if len(r.leaked) > 0 {
			s.t.Fatalf("leaked: %q", r.leaked)
		}
		if len(r.lost) > 0 {
			return fmt.Errorf("lost: %q", r.lost)
		}
		return nil
	})
}
