package fastpath_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// An exchange is the shape of a short connection.
type exchange struct {
	request, response int
	// ending is who closes first, or how: "client", "server", "half" (the client, before the
	// response), "lingering" (the server, which then waits for the client) or "reset".
	ending string
}

// A responder is a TCP server that the test drives in step with its client.
type responder struct {
	*net.TCPListener
	host *lab.Host
}

func listen(t *testing.T, h *lab.Host) responder {
	r := responder{host: h}
	h.Must(func() (err error) { r.TCPListener, err = net.ListenTCP("tcp", nil); return err })
	t.Cleanup(func() { _ = r.Close() })
	return r
}

func (r responder) at(family lab.Family) netip.AddrPort {
	return netip.AddrPortFrom(r.host.IP(family), r.Addr().(*net.TCPAddr).AddrPort().Port())
}

// open connects from a port, or from any if it is zero.
func (r responder) open(t *testing.T, from *lab.Host, port int, to netip.AddrPort) (client, server *net.TCPConn) {
	t.Helper()
	from.Must(func() error {
		conn, err := (&net.Dialer{LocalAddr: &net.TCPAddr{Port: port}, Timeout: lab.Patience}).Dial("tcp", to.String())
		client, _ = conn.(*net.TCPConn)
		return err
	})
	must(t, r.SetDeadline(time.Now().Add(lab.Patience)))
	server, err := r.AcceptTCP()
	must(t, err)
	must(t, errors.Join(client.SetDeadline(time.Now().Add(lab.Patience)), server.SetDeadline(time.Now().Add(lab.Patience))))
	return client, server
}

func send(t *testing.T, from, to net.Conn, size int) {
	t.Helper()
	message, got, sent := bytes.Repeat([]byte("twill"), size)[:size], make([]byte, size), make(chan error, 1)
	go func() { _, err := from.Write(message); sent <- err }()
	_, err := io.ReadFull(to, got)
	if must(t, errors.Join(err, <-sent)); !bytes.Equal(got, message) {
		t.Errorf("%d bytes from %s arrived changed", size, from.LocalAddr())
	}
}

func (e exchange) play(t *testing.T, client, server *net.TCPConn) {
	t.Helper()
	wantEnd := func(conn net.Conn, want error) {
		t.Helper()
		if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, want) {
			t.Errorf("%+v: %s got %v, not %v", e, conn.LocalAddr(), err, want)
		}
	}
	send(t, client, server, e.request)
	if e.ending == "half" {
		must(t, client.CloseWrite())
		wantEnd(server, io.EOF)
	}
	send(t, server, client, e.response)
	first, second, want := client, server, io.EOF
	switch e.ending {
	case "lingering":
		must(t, server.CloseWrite())
		wantEnd(client, io.EOF)
	case "server", "half":
		first, second = server, client
	case "reset":
		must(t, client.SetLinger(0))
		want = unix.ECONNRESET
	}
	must(t, first.Close())
	wantEnd(second, want)
	must(t, second.Close())
}

// waitYoung waits until some nodes show netfilter little more than the handshakes of short connections.
func (p *pair) waitYoung(r responder, from *lab.Host, to netip.AddrPort, nodes ...*lab.Node) {
	p.t.Helper()
	const connections = 20
	for _, n := range nodes {
		lab.Eventually(p.t, func() error {
			seen, opened := counter(n.Host, "forwarded"), counter(n.Host, "opened")
			r.connectOften(p.t, from, to, connections)
			seen, opened = counter(n.Host, "forwarded")-seen, counter(n.Host, "opened")-opened
			if opened < connections {
				p.t.Fatalf("netfilter on %s saw %d of %d connections open", n, opened, connections)
			}
			if seen > 5*connections {
				return fmt.Errorf("netfilter on %s saw %d packets of %d connections", n, seen, connections)
			}
			return nil
		})
	}
}

// youngService puts a responder behind a Service, whose short connections some nodes carry.
func (p *pair) youngService(nodes ...*lab.Node) (responder, netip.AddrPort) {
	p.t.Helper()
	r := listen(p.t, p.server.Host)
	service := p.service(r.at(lab.IPv4))
	p.waitYoung(r, p.client.Host, service, nodes...)
	return r, service
}

func (p *pair) wantAllClosed(r responder) {
	p.t.Helper()
	port := fmt.Sprintf("sport=%d ", r.at(lab.IPv4).Port())
	for _, n := range p.nodes {
		lab.Eventually(p.t, func() error {
			table, _ := n.ReadFile("/proc/thread-self/net/nf_conntrack")
			for line := range strings.Lines(table) {
				if strings.Contains(line, port) && strings.Contains(line, " tcp ") && !strings.Contains(line, " CLOSE ") && !strings.Contains(line, " TIME_WAIT ") &&
					!secondsLeftUnder(line, 120) {
					return fmt.Errorf("conntrack on %s has %s", n, line)
				}
			}
			return nil
		})
	}
}

func secondsLeftUnder(line string, limit int) bool {
	var seconds int
	_, _ = fmt.Sscan(strings.Fields(line)[4], &seconds)
	return seconds <= limit
}

// segments collects the TCP segments that a host receives or sends, without what NAT
// changes, after verifying their checksums.
func (p *pair) segments(h *lab.Host, direction byte) func() []string {
	t := p.t
	link, err := p.client.Netlink().LinkByName("eth0")
	must(t, err)
	return captureDirection(t, h, "eth0", direction, func(frame []byte) []byte {
		// The VXLAN device may merge segments into more than a pod can send.
		if tcpFrame(frame) == nil || len(frame) > ethernetLen+link.Attrs().MTU {
			return nil
		}
		ip := frame[ethernetLen:]
		addresses, segment := ip[8:40], ip[40:]
		if ip[0]>>4 == 4 {
			addresses, segment = ip[12:20], ip[20:]
		}
		if onesSum(addresses, []byte{0, unix.IPPROTO_TCP}, binary.BigEndian.AppendUint16(nil, uint16(len(segment))), segment) != 0xffff {
			t.Errorf("a bad TCP checksum in %.200x", frame)
		}
		return slices.Concat(segment[4:16], segment[18:min(len(segment), 64)])
	})
}

// On every way in and out, each end of a short connection must get the very segments
// that the other sent, and conntrack must know that the connection is over.
func TestShortConnectionsArriveAsTheyWereSent(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"vxlan", "host-gw"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			p := newPair(t, lab.Options{Families: lab.DualStack, Backend: backend})
			for name, w := range p.ways() {
				for _, h := range []*lab.Host{w.client, w.server} {
					disableOffload(h, "eth0")
				}
				r := listen(t, w.server)
				for _, family := range lab.DualStack {
					to := w.to(r.at(family))
					p.waitYoung(r, w.client, to, w.nodes...)

					// Each pair is what one end sends and what the other receives, which goes on for longer.
					there, back := [2]func() []string{}, [2]func() []string{}
					there[0], back[0] = p.segments(w.client, unix.PACKET_OUTGOING), p.segments(w.server, unix.PACKET_OUTGOING)
					there[1], back[1] = p.segments(w.server, unix.PACKET_HOST), p.segments(w.client, unix.PACKET_HOST)
					for _, ending := range []string{"client", "server", "half", "lingering", "reset"} {
						for _, sizes := range [][2]int{{0, 0}, {1, 1}, {300, 5000}, {40_000, 10}, {10, 100_000}} {
							client, server := r.open(t, w.client, 0, to)
							exchange{sizes[0], sizes[1], ending}.play(t, client, server)
						}
					}
					got := slices.Concat(there[1](), back[1]())
					sent := slices.Concat(there[0](), back[0]())
					slices.Sort(sent)
					// A capture may have missed the sending of a segment from before it began.
					strange := slices.DeleteFunc(slices.Clone(got), func(s string) bool { _, found := slices.BinarySearch(sent, s); return found })
					if len(got) < 200 || len(strange) > 1 {
						t.Errorf("%s, %s: of %d segments that arrived, nobody sent %q", name, family, len(got), strange)
					}
				}
				p.wantAllClosed(r)
			}
			p.wantNoBadChecksums()
			p.wantNothingInvalid()
		})
	}
}

func TestAYoungConnectionOutlivesItsAgent(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	r := listen(t, p.server.Host)
	service, agent := p.service(r.at(lab.IPv4)), p.nodes[0].Agent
	for name, fate := range map[string]func(){
		"runs on": func() {},
		"stops":   agent.Stop,
		"dies":    agent.Kill,
		"dies and is replaced": func() {
			agent.Kill()
			agent.Start()
			agent.WaitLog("the fast path is on")
		},
	} {
		if !agent.Running() {
			agent.Start()
		}
		p.waitYoung(r, p.client.Host, service, p.nodes[0])
		var pairs [][2]*net.TCPConn
		for range 4 {
			client, server := r.open(t, p.client.Host, 0, service)
			send(t, client, server, 1000)
			send(t, server, client, 1000)
			pairs = append(pairs, [2]*net.TCPConn{client, server})
		}
		fate()
		time.Sleep(promise)
		for i, ends := range pairs {
			lab.Eventually(t, func() error { return hasLongTimeout(p.nodes[0], ends[0].LocalAddr()) })
			send(t, ends[i%2], ends[1-i%2], 100_000) // Either end may speak first.
			exchange{100, 100, "client"}.play(t, ends[0], ends[1])
		}
		if p.wantNothingInvalid(); t.Failed() {
			t.Fatal("the agent", name)
		}
	}
}

// The programs of an agent that was killed go on for a second, and its successor's know nothing of what they hid.
func TestConnectionsThatOpenWhileAnAgentIsReplacedSurvive(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	r, service := p.youngService(p.nodes[0])
	agent := p.nodes[0].Agent
	agent.Kill()
	agent.Launch()
	var pairs [][2]*net.TCPConn
	for deadline := time.Now().Add(promise); time.Now().Before(deadline) && len(pairs) < 3000; {
		client, server := r.open(t, p.client.Host, 0, service)
		exchangeOften(t, client, server, 100, 1)
		pairs = append(pairs, [2]*net.TCPConn{client, server})
	}
	agent.WaitLog("the fast path is on")
	for _, ends := range pairs {
		exchange{100, 100, "client"}.play(t, ends[0], ends[1])
	}
}

func TestConnectionsSurviveTheRemovalOfAKilledAgentsPrograms(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	r, service := p.youngService(p.nodes[0])
	agent := p.nodes[0].Agent
	agent.Kill()
	var pairs [][2]*net.TCPConn
	for range 4 {
		client, server := r.open(t, p.client.Host, 0, service)
		exchangeOften(t, client, server, 1000, 1)
		pairs = append(pairs, [2]*net.TCPConn{client, server})
	}
	agent.Args = append(agent.Args, "--fast-path=off")
	agent.Start()
	waitRemoved(t, p.nodes[0])
	for _, ends := range pairs {
		exchange{100, 100, "client"}.play(t, ends[0], ends[1])
	}
	p.wantNothingInvalid()
}

func TestAShortConnectionsLastPacketMayBeLost(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	r, service := p.youngService(p.nodes...)
	p.server.Sh("nft 'add table ip test; add chain ip test in { type filter hook input priority 0; }; add rule ip test in tcp flags fin drop'")
	client, server := r.open(t, p.client.Host, 0, service)
	exchangeOften(t, client, server, 100, 1)
	must(t, server.CloseWrite())
	_, err := io.Copy(io.Discard, client)
	must(t, errors.Join(err, client.Close()))

	time.Sleep(promise)
	p.server.Sh("nft delete table ip test")
	_, err = io.Copy(io.Discard, server)
	must(t, errors.Join(err, server.Close()))
	p.wantNothingInvalid()
}

// A packet that enters the node may reach conntrack after one that entered later on another CPU, or never.
func TestConntrackHasCaughtUpOnlyOnceAPacketHasPassedIt(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node, r := p.nodes[0], listen(t, p.server.Host)
	p.waitYoung(r, p.client.Host, r.at(lab.IPv4), node)
	node.Agent.Kill() // It would soon make conntrack liberal.
	client, server := r.open(t, p.client.Host, 0, r.at(lab.IPv4))
	exchangeOften(t, client, server, 10, 1)
	time.Sleep(promise)
	node.Sh("nft 'add chain inet test raw { type filter hook prerouting priority raw; }; add rule inet test raw ip saddr %s drop'", p.client.IP(lab.IPv4))
	_, err := client.Write([]byte{0})
	must(t, err)
	must(t, client.SetReadDeadline(time.Now().Add(10*time.Second)))
	send(t, server, client, 10)
	p.wantNothingInvalid()
}

// waitAnswersCarried waits until some nodes show netfilter the queries, and few of their answers.
func (p *pair) waitAnswersCarried(from *lab.Host, to netip.AddrPort, nodes ...*lab.Node) {
	p.t.Helper()
	const queries = 40
	for _, n := range nodes {
		lab.Eventually(p.t, func() error {
			before := counter(n.Host, "forwarded")
			queryOften(p.t, from, to, queries)
			if seen := counter(n.Host, "forwarded") - before; seen < queries {
				p.t.Fatalf("netfilter on %s saw %d of %d queries", n, seen, queries)
			} else if seen > queries*5/4 {
				return fmt.Errorf("netfilter on %s saw %d packets of %d queries", n, seen, queries)
			}
			return nil
		})
	}
}

func TestAnswersToQueriesSkipNetfilterUntilARuleStopsThem(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	for _, h := range []*lab.Host{p.client.Host, p.server.Host} {
		disableOffload(h, "eth0")
	}
	for family, n := range p.nodes {
		service := p.service(p.server.Echo(lab.Family(family)))
		p.waitAnswersCarried(p.client.Host, service, p.nodes...)
		n.Sh("nft insert rule inet test forward udp sport %d drop", lab.EchoPort)
		for changed, unanswered := time.Now(), 0; unanswered < 3; {
			late := time.Since(changed)
			if _, err := p.client.DialWithin(300*time.Millisecond, "udp", service); err != nil {
				unanswered++
			} else if late > promise {
				t.Fatalf("a query was answered %s after the rule came on %s", late, n)
			}
		}
		n.Sh("nft flush chain inet test forward; nft add rule inet test forward counter name forwarded")
	}
	p.wantNoBadChecksums()
}

// One answer's action serves those to the client's other ports, but only if no rule tells them apart.
func TestARuleAboutTheClientsPortStopsAnswers(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	node, to := p.nodes[0], p.server.Echo(lab.IPv4)
	node.Sh("nft insert rule inet test forward udp dport 5000-5009 drop")
	time.Sleep(promise)
	for _, port := range []int{5000, 5009} {
		var conn *net.UDPConn
		p.client.Must(func() (err error) {
			conn, err = net.DialUDP("udp4", &net.UDPAddr{Port: port}, net.UDPAddrFromAddrPort(to))
			return err
		})
		p.waitAnswersCarried(p.client.Host, to, node)
		_, err := conn.Write([]byte("query"))
		must(t, errors.Join(err, conn.SetReadDeadline(time.Now().Add(300*time.Millisecond))))
		if _, err := conn.Read(make([]byte, 100)); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("reading an answer to port %d: %v", port, err)
		}
		must(t, conn.Close())
	}
}

func TestAnswersAreCarriedOnEveryWay(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{Families: lab.DualStack})
	for _, w := range p.ways() {
		disableOffload(w.server, "eth0")
		for _, family := range lab.DualStack {
			p.waitAnswersCarried(w.client, w.to(w.server.Echo(family)), w.nodes...)
		}
	}
	p.wantNoBadChecksums()
}

func TestALateAnswerStillArrives(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	p.waitAnswersCarried(p.client.Host, p.server.Echo(lab.IPv4), p.nodes...)
	var server *net.UDPConn
	p.server.Must(func() (err error) { server, err = net.ListenUDP("udp4", &net.UDPAddr{Port: 53}); return err })
	defer server.Close()
	service := p.service(netip.AddrPortFrom(p.server.IP(lab.IPv4), 53))
	var answer []func()
	for range 3 {
		client, err := p.client.DialContext(t.Context(), "udp", service.String())
		must(t, err)
		defer client.Close()
		_, err = client.Write([]byte("a query"))
		must(t, err)
		_, sender, err := server.ReadFromUDPAddrPort(make([]byte, 100))
		must(t, err)
		answer = append(answer, func() {
			_, err := server.WriteToUDPAddrPort([]byte("an answer"), sender)
			must(t, err)
			receive(t, client)
		})
		answer[len(answer)-1]()
	}
	time.Sleep(promise)
	for _, again := range answer {
		again()
	}
}
