package policy_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/policy"
	"twill/internal/policy/ruleset"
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

// arrivals holds the raw sockets of a site's hosts, and the probes that they received.
type arrivals struct {
	sockets  map[socketKey]*net.IPConn
	received sync.Map
}

func (a *arrivals) has(id uint32) bool {
	_, found := a.received.Load(id)
	return found
}

func (s *site) listen(host *lab.Host) {
	if s.arrivals.sockets == nil {
		s.arrivals.sockets = map[socketKey]*net.IPConn{}
	}
	host.Must(func() error {
		for _, family := range subnet.Families {
			for _, protocol := range protocols {
				conn, err := net.ListenIP(fmt.Sprintf("%s:%d", [...]string{"ip4", "ip6"}[family], uint8(protocol)), nil)
				if err != nil {
					return err
				}
				s.t.Cleanup(func() { _ = conn.Close() })
				s.arrivals.sockets[socketKey{host, family, protocol}] = conn
				go s.arrivals.receive(conn)
			}
		}
		return nil
	})
}

func (a *arrivals) receive(conn *net.IPConn) {
	// Anything longer is a tunnel's packet, which ends with the probe that it carries.
	const longestProbe = 32
	for packet := make([]byte, 1500); ; {
		n, _, err := conn.ReadFromIP(packet)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil && 4 <= n && n <= longestProbe {
			a.received.Store(binary.BigEndian.Uint32(packet[n-4:]), true)
		}
	}
}

func (s *site) probe(from *lab.Host, to netip.AddrPort, protocol policy.Protocol, allowed bool) probe {
	family := subnet.FamilyOf(to.Addr())
	conn := s.arrivals.sockets[socketKey{from, family, protocol}]
	return probe{fmt.Sprintf("%s from %s (%s) to %s", protocol, from, from.IP(family), to), func(id uint32) error {
		_, err := conn.WriteToIP(segment(protocol, from.IP(family), to, id), &net.IPAddr{IP: to.Addr().AsSlice()})
		return err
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
		drops, _, err := ruleset.ReadDrops(conn, nil)
		s.must(err)
		sum += drops.Ingress + drops.Egress + drops.Forged
	}
	return sum
}

// moment is the limit for probes whose drops may not be counted.
const moment = 300 * time.Millisecond

// try sends each probe once, and waits up to limit until every one has arrived
// or was counted as dropped.
func (s *site) try(probes []probe, limit time.Duration) (uncounted int, leaked, lost error) {
	before, ids := s.dropped(), make([]uint32, len(probes))
	for i, p := range probes {
		ids[i] = newID()
		if err := p.send(ids[i]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return 0, nil, fmt.Errorf("%s: %w", p.name, err)
		}
	}
	for deadline := time.Now().Add(limit); ; time.Sleep(2 * time.Millisecond) {
		leaked, lost, uncounted = nil, nil, len(probes)-int(s.dropped()-before)
		for i, p := range probes {
			arrived := s.arrivals.has(ids[i])
			if arrived {
				uncounted--
			}
			if arrived && !p.allowed {
				leaked = errors.Join(leaked, errors.New(p.name+" arrived"))
			} else if !arrived && p.allowed {
				lost = errors.Join(lost, errors.New(p.name+" did not arrive"))
			}
		}
		if uncounted <= 0 || time.Now().After(deadline) {
			return uncounted, leaked, lost
		}
	}
}

// eventually waits for a round in which every probe fares as it should.
func (s *site) eventually(probes ...[]probe) {
	s.t.Helper()
	lab.Eventually(s.t, func() error {
		_, leaked, lost := s.try(slices.Concat(probes...), moment)
		return errors.Join(leaked, lost)
	})
}

// already is eventually, except that no denied probe may ever arrive.
func (s *site) already(probes ...[]probe) {
	s.t.Helper()
	lab.Eventually(s.t, func() error {
		s.t.Helper()
		_, leaked, lost := s.try(slices.Concat(probes...), moment)
		s.must(leaked)
		return lost
	})
}
