package policy_test

import (
	"bufio"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"twill/internal/lab"
	"twill/internal/subsystem/policy/enforcer"
)

// The Outside host has all of these, which stand for the internet.
var internet = [...]netip.Prefix{lab.IPv4: netip.MustParsePrefix("198.18.0.0/15"), lab.IPv6: netip.MustParsePrefix("2001:db8::/64")}

func webAddress(family lab.Family, n int) netip.Addr {
	bytes := internet[family].Addr().AsSlice()
	bytes[len(bytes)-2], bytes[len(bytes)-1] = byte(n>>8), byte(n)
	addr, _ := netip.AddrFromSlice(bytes)
	return addr
}

// testZone takes the address from a name's first label, such as h7, which may also ask for more.
func testZone(question dnsmessage.Question) (records []dnsmessage.Resource) {
	name, family := question.Name.String(), lab.IPv4
	if question.Type == dnsmessage.TypeAAAA {
		family = lab.IPv6
	}
	var kind rune
	var n int
	if _, err := fmt.Sscanf(strings.ToLower(name), "%c%d.", &kind, &n); err != nil {
		kind, n = 'h', 1
	}
	switch kind {
	case 'c': // A chain of CNAMEs, out of order, and a record that is not on it.
		return []dnsmessage.Resource{
			lab.AddressRecord("edge.cdn.test.", webAddress(family, n), 300), lab.AliasRecord("www.cdn.test.", "edge.cdn.test."),
			lab.AliasRecord(name, "www.cdn.test."), lab.AddressRecord("other.test.", webAddress(family, n+1), 300),
		}
	case 'm': // Many, in more than one packet.
		for i := range 150 {
			records = append(records, lab.AddressRecord(name, webAddress(family, n+i), 300))
		}
		return records
	case 's': // Short-lived.
		return []dnsmessage.Resource{lab.AddressRecord(name, webAddress(family, n), 1)}
	default:
		return []dnsmessage.Resource{lab.AddressRecord(name, webAddress(family, n), 300)}
	}
}

var (
	asBuild   = lab.PodOptions{Labels: map[string]string{"role": "build"}}
	asKubeDNS = lab.PodOptions{Namespace: "kube-system", Labels: map[string]string{"k8s-app": "kube-dns"}}
	nodeLocal = netip.MustParseAddr("169.254.20.10")
)

// A dnsSite has the manual's policy for the package mirror, and a resolver pod on its last node.
type dnsSite struct {
	*site
	server *lab.Pod
	// resolver is indexed by family.
	resolver []netip.Addr
}

// newDNSSite puts the resolver behind the kube-dns Service if there is a kube-proxy.
func newDNSSite(t *testing.T, nodes int, options lab.Options) *dnsSite {
	if options.KubeProxy == "" {
		options.Flags = append(options.Flags, fmt.Sprintf("--cluster-dns=10.244.%d.2", nodes))
	}
	s := &dnsSite{site: newSite(t, nodes, options)}
	s.server = s.addPod(nodes-1, asKubeDNS)
	s.server.ServeDNS(testZone, s.server.IPs...)
	if s.resolver = s.server.IPs; options.KubeProxy != "" {
		s.resolver = s.AddNamedService("kube-system", "kube-dns", lab.DNSPort, s.server).IPs
	}
	s.allowMirror()
	return s
}

// allowMirror sets up the internet, and applies the manual's policy.
func (s *dnsSite) allowMirror() {
	for _, family := range s.Options.Families {
		s.Outside.Sh("ip route add local %s dev lo", internet[family])
	}
	s.defineClusterPolicies()
	s.API.Apply(s.example("package-mirror"))
}

// addBuild adds a pod that the policy selects, and waits until it can reach the resolver.
func (s *dnsSite) addBuild(node int) *lab.Pod {
	pod := s.addPod(node, asBuild)
	s.waitPod(pod, func(p enforcer.PodStatus) bool { return len(p.Egress) > 0 })
	for _, resolver := range s.resolver {
		lab.Eventually(s.t, func() error {
			_, err := pod.LookUp("udp", resolver, "warm.test.", lab.IPv4)
			return err
		})
	}
	return pod
}

func (s *dnsSite) lookUp(pod *lab.Pod, protocol string, resolver netip.Addr, name string, family lab.Family) []netip.Addr {
	s.t.Helper()
	addresses, err := pod.LookUp(protocol, resolver, name, family)
	if err != nil || len(addresses) == 0 {
		s.t.Fatalf("%s over %s: %v, %v", name, protocol, addresses, err)
	}
	return addresses
}

// https probes the one port that the policy allows.
func (s *dnsSite) https(pod *lab.Pod, family lab.Family, n int, allowed bool) []probe {
	return []probe{s.probe(pod.Host, netip.AddrPortFrom(webAddress(family, n), 443), protocols[0], allowed)}
}

// atOnce is already, but with no second try for what is allowed.
func (s *dnsSite) atOnce(probes ...[]probe) {
	s.t.Helper()
	before := s.dropped()
	all := slices.Concat(probes...)
	denied := len(slices.DeleteFunc(slices.Clone(all), func(p probe) bool { return p.allowed }))
	if r := s.try(all); len(r.leaked) > 0 || len(r.lost) > 0 && int(s.dropped()-before) > denied {
		s.t.Fatalf("leaked: %q, lost: %q", r.leaked, r.lost)
	}
	s.already(all)
}

func TestTheManualsMirrorExample(t *testing.T) {
	t.Parallel()
	s := newDNSSite(t, 2, lab.Options{Families: lab.DualStack, KubeProxy: "nftables"})
	// An answer reaches one through the tunnel, and the other across the bridge.
	far, near, unselected := s.addBuild(0), s.addBuild(1), s.addPod(0)
	n := 0
	for _, pod := range []*lab.Pod{far, near} {
		for _, protocol := range lab.Protocols {
			for _, family := range s.Options.Families {
				n += 200
				// The family of the query has no bearing on that of the answer.
				ask := func(format string, n int) {
					s.lookUp(pod, protocol, s.resolver[1-family], fmt.Sprintf(format, n), family)
				}
				s.already(s.https(pod, family, n, false))
				ask("H%d.Packages.EXAMPLE.com.", n)
				ask("c%d.eu.packages.example.com.", n+1)
				ask("h%d.example.com.", n+3)
				ask("h%d.other-packages.example.com.", n+4)
				ask("m%d.packages.example.com.", n+10)
				s.atOnce(s.https(pod, family, n, true), s.https(pod, family, n+1, true), s.https(pod, family, n+159, true),
					s.https(pod, family, n+2, false), s.https(pod, family, n+3, false), s.https(pod, family, n+4, false),
					s.toAddress(pod.Host, netip.AddrPortFrom(webAddress(family, n), 80), false))
			}
		}
	}

	// Neither another pod's answer counts, nor one from the resolver past its Service.
	neighbour := s.addBuild(0)
	s.lookUp(unselected, "udp", s.resolver[0], "mirror.example.com.", lab.IPv4)
	s.lookUp(neighbour, "udp", s.resolver[0], "mirror.example.com.", lab.IPv4)
	s.lookUp(far, "udp", s.server.IPs[0], "mirror.example.com.", lab.IPv4)
	s.atOnce(s.https(neighbour, lab.IPv4, 1, true), s.https(far, lab.IPv4, 1, false))

	node := s.nodes[0]
	for destination, want := range map[string]string{
		"mirror.example.com":      fmt.Sprintf("allowed: default/%s (%s) -> mirror.example.com (198.18.0.1) 443/TCP", neighbour.Name, neighbour.IPs[0]),
		"198.18.0.1":              `-> mirror.example.com (198.18.0.1) 443/TCP`,
		"A.packages.example.com.": `allowed  Admin policy package-mirror, rule spec.egress[1] "mirror"`,
		"packages.example.com":    `denied   Admin policy package-mirror, rule spec.egress[2]`,
	} {
		if text, _ := node.Exec(lab.Binary("twill"), "policy", "explain", "default/"+neighbour.Name, destination, "443"); !strings.Contains(text, want) || strings.Contains(text, "lookup failed") {
			t.Errorf("want %q, and no failed lookup, in:\n%s", want, text)
		}
	}
	lab.Eventually(t, func() error {
		s.try(s.toAddress(neighbour.Host, netip.AddrPortFrom(webAddress(lab.IPv4, 1), 80), false))
		text, _ := node.Exec(lab.Binary("twill"), "connections", "--denied", "--port=80")
		for line := range strings.Lines(text) {
			if strings.Contains(line, "mirror.example.com") && strings.Contains(line, "198.18.0.1") && strings.Contains(line, `Admin:package-mirror  spec.egress[2] "the-rest"`) {
				return nil
			}
		}
		return fmt.Errorf("no line has the name, its address, and the tier, policy and rule:\n%s", text)
	})
	if listing := node.Sh("nft list table inet twill-dns"); strings.Contains(listing, unselected.IPs[0].String()) {
		t.Errorf("the queries of a pod that no rule selects are queued:\n%s", listing)
	}
	s.deleteClusterPolicy("package-mirror")
	s.waitState(enforcer.Idle, node)
	if left := node.Sh("nft list tables; cat /proc/net/netfilter/nfnetlink_queue"); strings.Contains(left, "twill-dns") || strings.Contains(left, "29815") {
		t.Errorf("something is left:\n%s", left)
	}
}

// allowCache lets pods reach a cache's addresses, as the manual says to.
func (s *dnsSite) allowCache(addresses ...netip.Addr) {
	var networks []string
	for _, addr := range addresses {
		networks = append(networks, netip.PrefixFrom(addr, addr.BitLen()).String())
	}
	s.putClusterSpec("cache", `{tier: Admin, priority: 1, subject: {namespaces: {}}, egress: [{action: Accept, to: [{networks: [`+strings.Join(networks, ", ")+`]}]}]}`)
}

// addNodeLocalCache sets up the first node as NodeLocal DNSCache does. It takes its own address
// and the Service's, and keeps their DNS from conntrack, and so from kube-proxy.
func (s *dnsSite) addNodeLocalCache(device string, addresses ...netip.Addr) {
	s.allowCache(addresses...)
	for _, addr := range addresses {
		s.nodes[0].Sh(`ip address add %[1]s dev %[2]s
			for p in tcp udp; do
				query="-p $p -d %[1]s --dport 53" answer="-p $p -s %[1]s --sport 53"
				iptables -t raw -I PREROUTING $query -j NOTRACK; iptables -I INPUT $query -j ACCEPT
				iptables -t raw -I OUTPUT $answer -j NOTRACK; iptables -I OUTPUT $answer -j ACCEPT
				iptables -t raw -I OUTPUT $query -j NOTRACK
			done`, addr, device)
	}
}

func TestDomainNamesWithANodeLocalCache(t *testing.T) {
	t.Parallel()
	s := newDNSSite(t, 1, lab.Options{KubeProxy: "iptables"})
	node, pod, addresses := s.nodes[0], s.addBuild(0), []netip.Addr{nodeLocal, s.resolver[0]}
	s.allowCache(addresses...)

	// Without the cache, whoever else answers at its address is not trusted.
	s.Outside.Sh("ip address add %s dev lo", nodeLocal)
	s.Outside.ServeDNS(testZone, nodeLocal)
	pod.WaitDial("udp", netip.AddrPortFrom(nodeLocal, lab.EchoPort))
	s.lookUp(pod, "udp", nodeLocal, "h9.packages.example.com.", lab.IPv4)
	s.already(s.https(pod, lab.IPv4, 9, false))

	s.addNodeLocalCache("lo", addresses...)
	node.ServeDNS(testZone, addresses...)
	n := 10
	for _, addr := range addresses {
		for _, protocol := range lab.Protocols {
			n++
			s.lookUp(pod, protocol, addr, fmt.Sprintf("h%d.packages.example.com.", n), lab.IPv4)
			s.atOnce(s.https(pod, lab.IPv4, n, true))
		}
	}
}

func TestTheFirstConnectionAfterEachAnswerWorks(t *testing.T) {
	t.Parallel()
	s := newDNSSite(t, 1, lab.Options{})
	s.Outside.Serve(443)
	pod := s.addBuild(0)
	s.lookUp(pod, "udp", s.resolver[0], "mirror.example.com.", lab.IPv4)
	open := s.dial(pod, 1)
	pod.Must(func() error {
		for from := 2; from < 10_002; from += 10 {
			if err := connectToNames(s.resolver[0], from, from+10); err != nil {
				return err
			}
		}
		return nil
	})
	// A SYN that was sent again would hide the drop of the first.
	if dropped := s.dropped(); dropped > 0 {
		t.Errorf("%d packets were dropped", dropped)
	}
	s.expectEcho(open)
	lab.Eventually(t, func() error {
		if kept := strings.Count(s.nodes[0].Sh("nft list set inet twill-policy once-resolved-v4"), "comment"); kept < 3000 || kept > 4200 {
			return fmt.Errorf("the kernel keeps %d addresses for one pod", kept)
		}
		return nil
	})
}

// connectToNames looks up some names through one socket, and connects to each right after its answer.
func connectToNames(resolver netip.Addr, from, to int) error {
	dns, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(resolver, lab.DNSPort)))
	if err != nil {
		return err
	}
	defer dns.Close()
	if err := dns.SetDeadline(time.Now().Add(lab.Patience)); err != nil {
		return err
	}
	for n := from; n < to; n++ {
		addresses, err := lab.LookUpOn(dns, fmt.Sprintf("h%d.packages.example.com.", n), lab.IPv4)
		if err != nil || len(addresses) != 1 {
			return errors.Join(fmt.Errorf("name %d has the addresses %v", n, addresses), err)
		}
		conn, err := net.DialTimeout("tcp", netip.AddrPortFrom(addresses[0], 443).String(), lab.Patience)
		if err != nil {
			return fmt.Errorf("name %d: %w", n, err)
		}
		if err := conn.Close(); err != nil {
			return err
		}
	}
	return nil
}

// An echo is a connection to an echo server.
type echo struct {
	net.Conn
	lines *bufio.Reader
}

func (s *dnsSite) dial(pod *lab.Pod, n int) echo {
	s.t.Helper()
	conn, err := pod.DialContext(s.t.Context(), "tcp", netip.AddrPortFrom(webAddress(lab.IPv4, n), 443).String())
	s.must(err)
	s.t.Cleanup(func() { _ = conn.Close() })
	e := echo{conn, bufio.NewReader(conn)}
	_, err = e.lines.ReadString('\n')
	s.must(err)
	return e
}

func (s *dnsSite) expectEcho(e echo) {
	s.t.Helper()
	s.must(e.SetDeadline(time.Now().Add(lab.Patience)))
	_, err := fmt.Fprintln(e, "still there")
	s.must(err)
	_, err = e.lines.ReadString('\n')
	s.must(err)
}

func TestAnAddressExpiresButItsConnectionGoesOn(t *testing.T) {
	t.Parallel()
	s := newDNSSite(t, 1, lab.Options{Flags: []string{"--domain-grace-period=4s", "--fast-path=off"}})
	s.Outside.Serve(443)
	node, pod := s.nodes[0], s.addBuild(0)
	asked := time.Now()
	s.lookUp(pod, "udp", s.resolver[0], "s2.packages.example.com.", lab.IPv4)
	open := s.dial(pod, 2)
	s.lookUp(pod, "udp", s.resolver[0], "s3.packages.example.com.", lab.IPv4)
	s.lookUp(pod, "udp", s.resolver[0], "h3.packages.example.com.", lab.IPv4)
	s.eventually(s.https(pod, lab.IPv4, 2, false))
	if lasted := time.Since(asked); lasted < 5*time.Second {
		t.Errorf("a TTL of 1 s and a grace period of 4 s lasted %s", lasted)
	}
	s.expectEcho(open)
	node.Agent.Restart()
	s.expectEcho(open)
	s.already(s.https(pod, lab.IPv4, 2, false), s.https(pod, lab.IPv4, 3, true))

	// A wider rule keeps the connection, and one that no longer has the name stops it.
	allow := func(domain string) {
		s.API.Apply(strings.Replace(s.example("package-mirror"), "*.packages.example.com", domain, 1))
	}
	allow("*.example.com")
	lab.Eventually(t, func() error {
		_, err := node.Exec(lab.Binary("twill"), "policy", "explain", "default/"+pod.Name, "www.example.com", "443")
		return err
	})
	s.expectEcho(open)
	allow("www.example.com")
	s.eventually(s.https(pod, lab.IPv4, 3, false))
	before := s.dropped()
	_, err := fmt.Fprintln(open, "still there")
	s.must(err)
	lab.Eventually(t, func() error {
		if s.dropped() == before {
			return fmt.Errorf("the connection to a name that is no longer allowed goes on")
		}
		return nil
	})
}

func TestDomainNamesThroughRestartsAndFlushes(t *testing.T) {
	t.Parallel()
	s := newDNSSite(t, 2, lab.Options{})
	node, pod := s.nodes[0], s.addBuild(0)
	ask := func(pod *lab.Pod, n int) {
		s.lookUp(pod, "udp", s.resolver[0], fmt.Sprintf("h%d.packages.example.com.", n), lab.IPv4)
	}
	ask(pod, 2)
	// The fast path would take a connection that lasts.
	lasting, err := pod.DialContext(t.Context(), "tcp", netip.AddrPortFrom(s.resolver[0], lab.DNSPort).String())
	s.must(err)
	defer lasting.Close()
	askLasting := func(from int) {
		for n := from; n < from+30; n++ {
			_, err := lab.LookUpOn(lasting, fmt.Sprintf("h%d.packages.example.com.", n), lab.IPv4)
			s.must(err)
			s.atOnce(s.https(pod, lab.IPv4, n, true))
		}
	}
	askLasting(100)

	stop, failure := make(chan struct{}), make(chan error)
	go func() {
		for {
			_, err := pod.LookUp("udp", s.resolver[0], "elsewhere.test.", lab.IPv4)
			select {
			case <-stop:
			default:
				if err == nil {
					continue
				}
				<-stop
			}
			failure <- err
			return
		}
	}()
	node.Agent.Stop()
	ask(pod, 3)
	s.already(s.https(pod, lab.IPv4, 2, true), s.https(pod, lab.IPv4, 3, false))
	node.Agent.Start()
	for range 3 {
		node.Agent.Restart()
	}
	close(stop)
	if err := <-failure; err != nil {
		t.Errorf("the restart lost a query: %v", err)
	}
	s.atOnce(s.https(pod, lab.IPv4, 2, true), s.https(pod, lab.IPv4, 3, false))
	askLasting(200)

	node.Sh("nft flush ruleset")
	s.eventually(s.https(pod, lab.IPv4, 2, true), s.https(pod, lab.IPv4, 3, false))
	lab.Eventually(t, func() error {
		_, err := node.Exec("nft", "list", "table", "inet", "twill-dns")
		return err
	})
	ask(pod, 4)
	s.atOnce(s.https(pod, lab.IPv4, 4, true))
	node.Sh(`rules=$(nft list table inet twill-policy) && echo "$rules" | unshare --net nft -f -`)

	// The address's next pod inherits nothing, whether or not an agent saw the last one go.
	for _, agentAway := range []bool{false, true} {
		ask(pod, 2)
		if agentAway {
			node.Agent.Stop()
		}
		last := pod
		last.Remove()
		s.rewind(0)
		if pod = s.addPod(0, asBuild); agentAway {
			node.Agent.Start()
		}
		lab.Eventually(t, func() error {
			_, err := pod.LookUp("udp", s.resolver[0], "warm.test.", lab.IPv4)
			return err
		})
		if pod.IPs[0] != last.IPs[0] {
			t.Fatalf("%s did not get the address of %s", pod, last)
		}
		s.already(s.https(pod, lab.IPv4, 2, false))
	}
}
