package backends

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// stopsSendingToAPeerThatLeaves listens in the place of the far node's agent,
// since this backend keeps its peers where no one else can see them.
func (p *pair) stopsSendingToAPeerThatLeaves() {
	var port *net.UDPConn
	lab.Eventually(p, func() error {
		return p.far.Node.Do(func() (err error) {
			port, err = net.ListenUDP("udp", &net.UDPAddr{Port: 8285})
			return err
		})
	})
	defer port.Close()
	arrives := func(to netip.AddrPort) bool {
		conn, err := p.near.DialContext(p.Context(), "udp", to.String())
		p.check(err)
		defer conn.Close()
		_, err = conn.Write([]byte("anyone there?"))
		p.check(errors.Join(err, port.SetReadDeadline(time.Now().Add(200*time.Millisecond))))
		_, err = port.Read(make([]byte, 1))
		return !errors.Is(err, os.ErrDeadlineExceeded)
	}
	await := func(want bool) {
		for _, family := range p.cluster.Options.Families {
			lab.Eventually(p, func() error {
				if arrives(p.far.Echo(family)) != want {
					return fmt.Errorf("want %s packets to reach the far node: %t", family, want)
				}
				return nil
			})
		}
	}
	await(true)
	p.deleteFarLease()
	await(false)
}

// One datagram in 65,536 has a checksum that comes out as zero, which IPv6 must send as 0xffff.
func TestUDPCarriesADatagramWhoseChecksumIsZero(t *testing.T) {
	t.Parallel()
	nodes := lab.New(t, lab.Options{Etcd: true, Backend: "udp", Families: lab.DualStack}).AddNodes(2)
	client, server := nodes[0].AddPod(), nodes[1].AddPod()
	lab.Mesh(t, client, server)
	conn, err := client.DialContext(t.Context(), "udp", server.Echo(lab.IPv6).String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	const length = 8 + 2
	sum := unix.IPPROTO_UDP + 2*length + lab.EchoPort + conn.LocalAddr().(*net.UDPAddr).Port
	for word := range slices.Chunk(slices.Concat(client.IP(lab.IPv6).AsSlice(), server.IP(lab.IPv6).AsSlice()), 2) {
		sum += int(binary.BigEndian.Uint16(word))
	}
	_, err = conn.Write(binary.BigEndian.AppendUint16(nil, uint16(0xffff-sum%0xffff)))
	if err = errors.Join(err, conn.SetReadDeadline(time.Now().Add(lab.Patience))); err == nil {
		_, err = conn.Read(make([]byte, 2))
	}
	if err != nil {
		t.Error(err)
	}
}
