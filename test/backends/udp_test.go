package backends

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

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
