package policy_test

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/subsystem/policy"
	"twill/internal/subsystem/policy/enforcer"
	"twill/subnet"
)

// A frame is a UDP probe with every header up to the sender.
type frame struct {
	fromMAC, toMAC net.HardwareAddr
	// tags is how many times it is tagged with VLAN 0.
	tags     int
	from, to netip.Addr
}

func (f frame) bytes(id uint32) []byte {
	payload := segment(policy.UDP, f.from, netip.AddrPortFrom(f.to, probePort), id)
	return slices.Concat(f.toMAC, f.fromMAC, slices.Repeat([]byte{0x81, 0, 0, 0}, f.tags), ipPacket(unix.IPPROTO_UDP, f.from, f.to, payload))
}

// ipPacket returns a packet, after its EtherType.
func ipPacket(protocol byte, from, to netip.Addr, payload []byte) []byte {
	if from.Is6() {
		return slices.Concat([]byte{0x86, 0xdd, 0x60, 0, 0, 0, 0, byte(len(payload)), protocol, 255}, from.AsSlice(), to.AsSlice(), payload)
	}
	header := slices.Concat([]byte{0x45, 0, 0, byte(20 + len(payload)), 0, 0, 0, 0, 64, protocol, 0, 0}, from.AsSlice(), to.AsSlice())
	binary.BigEndian.PutUint16(header[10:], checksum(header))
	return slices.Concat([]byte{0x08, 0x00}, header, payload)
}

func inject(pod *lab.Host, frame []byte) error {
	return pod.Do(func() error {
		link, err := net.InterfaceByName("eth0")
		if err != nil {
			return err
		}
		socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(socket)
		return unix.Sendto(socket, frame, 0, &unix.SockaddrLinklayer{Ifindex: link.Index})
	})
}

func macOf(host *lab.Host, device string) (mac net.HardwareAddr) {
	host.Must(func() error {
		link, err := net.InterfaceByName(device)
		if err == nil {
			mac = link.HardwareAddr
		}
		return err
	})
	return mac
}

// A forgeryCase is a pod that no policy lets reach db, and the pods whose names it may borrow.
type forgeryCase struct{ forger, db, farDB, friend, farFriend *lab.Pod }

var (
	dbLinkLocal = netip.MustParseAddr("fe80::db")
	// A bridge shows frames for LLDP's address to none of its own hooks.
	lldp = net.HardwareAddr{0x01, 0x80, 0xc2, 0, 0, 0x0e}
)

// forgeries returns each way past a policy that works where nothing is checked.
func (h forgeryCase) forgeries(arrive bool) (probes []probe) {
	add := func(name string, f frame) {
		send := func(id uint32) error { return inject(h.forger.Host, f.bytes(id)) }
		probes = append(probes, probe{fmt.Sprintf("%s, from %s to %s,", name, f.from, f.to), send, arrive})
	}
	own, db, gateway := macOf(h.forger.Host, "eth0"), macOf(h.db.Host, "eth0"), macOf(h.db.Node.Host, "cni0")
	for _, ip := range h.forger.IPs {
		family := subnet.FamilyOf(ip)
		to, farTo, friend := h.db.IP(family), h.farDB.IP(family), h.friend.IP(family)
		add("a neighbour's address", frame{own, db, 0, friend, to})
		add("a neighbour's address, to another node", frame{own, gateway, 0, friend, farTo})
		add("a neighbour's address, under two tags", frame{own, gateway, 2, friend, farTo})
		add("a far pod's address", frame{own, db, 0, h.farFriend.IP(family), to})
		add("the node's address", frame{own, db, 0, subnet.Gateway(h.db.Node.Subnet(family)).Addr(), to})
		add("another node's address, around the bridge", frame{own, lldp, 0, h.farDB.Node.IP(family), h.db.Node.IP(family)})
		add("a VLAN tag", frame{own, db, 1, ip, to})
	}
	add("link-local addresses", frame{own, db, 0, netip.MustParseAddr("fe80::bad"), dbLinkLocal})
	if ip := h.forger.IP(lab.IPv6); ip.IsValid() {
		add("a link-local destination", frame{own, db, 0, ip, dbLinkLocal})
		add("multicast", frame{own, db, 0, ip, netip.IPv6LinkLocalAllNodes()})
	}
	add("broadcast", frame{own, db, 0, h.forger.IP(lab.IPv4), netip.MustParseAddr("255.255.255.255")})
	return probes
}

func TestForgeriesInADualStackCluster(t *testing.T) { tryForgeries(t, lab.DualStack) }
func TestForgeriesInAnIPv4Cluster(t *testing.T)     { tryForgeries(t, lab.IPv4Only) }

func tryForgeries(t *testing.T, families []lab.Family) {
	t.Parallel()
	s := newSite(t, 2, lab.Options{Families: families})
	h := forgeryCase{forger: s.addPod(0), db: s.addPod(0, asDB), friend: s.addPod(0, asTrusted), farDB: s.addPod(1, asDB), farFriend: s.addPod(1, asTrusted)}
	h.db.Sh("ip addr add %s/64 dev eth0 nodad", dbLinkLocal)
	s.eventually(h.forgeries(true))

	s.putPolicy("db", onlyTrustedReachDB)
	s.waitState(enforcer.Active, s.nodes...)
	honest := slices.Concat(s.allowed(h.friend, h.db), s.allowed(h.friend, h.farDB), s.allowed(h.farFriend, h.db))
	s.already(h.forgeries(false), honest)
	s.waitPod(h.forger, func(p enforcer.PodStatus) bool { return p.Drops.Forged > 0 })
	s.waitPod(h.friend, func(p enforcer.PodStatus) bool { return p.Drops.Forged == 0 })
	h.tryImpersonation(s)
	h.tryTunnels(s)

	// What goes around the bridge has no pod to count against, and is in the total.
	around := frame{macOf(h.forger.Host, "eth0"), lldp, 0, h.farDB.Node.IPs[0], h.db.Node.IPs[0]}
	s.eventually([]probe{{name: "around the bridge", send: func(id uint32) error { return inject(h.forger.Host, around.bytes(id)) }}})

	// The same holds for a pod that the agent has never seen.
	s.nodes[0].Agent.Kill()
	h.forger = s.addPod(0)
	s.already(h.forgeries(false), honest)
	h.tryImpersonation(s)
}

// tryImpersonation has the forger claim db's MAC and addresses, so as to get its traffic.
func (h forgeryCase) tryImpersonation(s *site) {
	s.t.Helper()
	node, own, db := h.db.Node, macOf(h.forger.Host, "eth0"), macOf(h.db.Host, "eth0")
	gateway := macOf(node.Host, "cni0")
	lab.Reach(s.t, node, h.db)
	portOfDB := func() string { return node.Sh("bridge fdb get %s br cni0", db) }
	before := portOfDB()

	for _, to := range []net.HardwareAddr{gateway, lldp} {
		s.must(inject(h.forger.Host, frame{db, to, 0, h.forger.IPs[0], node.IPs[0]}.bytes(newID())))
		if after := portOfDB(); after != before {
			s.t.Errorf("a frame to %s moved db's MAC from %s to %s", to, before, after)
		}
	}

	router := subnet.Gateway(node.Subnet(lab.IPv4)).Addr()
	s.must(inject(h.forger.Host, slices.Concat(gateway, own, []byte{0x08, 0x06, 0, 1, 0x08, 0, 6, 4, 0, 1}, own, h.db.IP(lab.IPv4).AsSlice(), make([]byte, 6), router.AsSlice())))
	if target := h.db.IP(lab.IPv6); target.IsValid() {
		from, to := h.forger.IP(lab.IPv6), netip.IPv6LinkLocalAllNodes()
		advertisement := slices.Concat([]byte{136, 0, 0, 0, 0x20, 0, 0, 0}, target.AsSlice(), []byte{2, 1}, own)
		pseudoHeader := slices.Concat(from.AsSlice(), to.AsSlice(), []byte{0, unix.IPPROTO_ICMPV6, 0, byte(len(advertisement))})
		binary.BigEndian.PutUint16(advertisement[2:], checksum(append(pseudoHeader, advertisement...)))
		s.must(inject(h.forger.Host, slices.Concat(gateway, own, ipPacket(unix.IPPROTO_ICMPV6, from, to, advertisement))))
	}
	for _, addr := range h.db.IPs {
		if entry := node.Sh("ip neigh show %s dev cni0", addr); !strings.Contains(entry, db.String()) {
			s.t.Errorf("the node takes the forger for db: %s", entry)
		}
	}
}

// tryTunnels has the forger send the tunnel's own packets, which work when a node sends them.
func (h forgeryCase) tryTunnels(s *site) {
	s.t.Helper()
	tunnel := func(sender *lab.Host, from, to *lab.Pod, outer netip.Addr, arrives bool) []probe {
		inner := frame{net.HardwareAddr{2, 0, 0, 0, 0, 1}, macOf(to.Node.Host, "flannel.1"), 0, from.IPs[0], to.IPs[0]}
		return []probe{{fmt.Sprintf("VXLAN from %s to %s", sender, outer), func(id uint32) error {
			conn, err := sender.DialContext(s.t.Context(), "udp", netip.AddrPortFrom(outer, 8472).String())
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = conn.Write(append([]byte{0x08, 0, 0, 0, 0, 0, 1, 0}, inner.bytes(id)...))
			return err
		}, arrives}}
	}
	for i, db := range []*lab.Pod{h.db, h.farDB} {
		from := []*lab.Pod{h.farFriend, h.friend}[i]
		own := db.Node.Subnet(lab.IPv4)
		s.already(
			tunnel(from.Node.Host, from, db, db.Node.IPs[0], true),
			tunnel(h.forger.Host, from, db, db.Node.IPs[0], false),
			tunnel(h.forger.Host, from, db, own.Addr(), false),
			tunnel(h.forger.Host, from, db, subnet.Gateway(own).Addr(), false),
		)
	}
}
