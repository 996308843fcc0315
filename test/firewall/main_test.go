// Package firewall_test checks the agent's firewall in the lab, with real traffic.
package firewall_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"twill/internal/lab"
	"twill/internal/linux/nft"
	"twill/internal/subsystem/tunnelfilter"
)

func TestMain(m *testing.M) { lab.Main(m) }

// wantSource waits until a server sees new connections come from an address.
func wantSource(t *testing.T, from *lab.Host, to netip.AddrPort, want netip.Addr) {
	t.Helper()
	for _, protocol := range lab.Protocols {
		lab.Eventually(t, func() error {
			seen, err := from.Dial(protocol, to)
			if err == nil && seen != want {
				err = fmt.Errorf("%s to %s %s: the server saw %s, want %s", from, protocol, to, seen, want)
			}
			return err
		})
	}
}

// wantEgress waits until a pod reaches the outside under its node's address.
func wantEgress(t *testing.T, c *lab.Cluster, pod *lab.Pod) {
	t.Helper()
	for _, family := range c.Options.Families {
		wantSource(t, pod.Host, c.Outside.Echo(family), pod.Node.IP(family))
	}
}

// routePods gives a host the way to a node's pods, or to all pods through that node.
func routePods(host *lab.Host, via *lab.Node, pods ...netip.Prefix) {
	for _, prefix := range pods {
		for _, ip := range via.IPs {
			if ip.Is4() == prefix.Addr().Is4() {
				host.Sh("ip route replace %s via %s", prefix, ip)
			}
		}
	}
}

// onNode calls use with a connection to a node's nftables.
func onNode(node *lab.Node, use func(*nft.Conn) error) {
	node.Must(func() error {
		conn, err := nft.Open()
		if err != nil {
			return err
		}
		defer conn.Close()
		return use(conn)
	})
}

func readDrops(node *lab.Node) (drops tunnelfilter.Drops) {
	onNode(node, func(conn *nft.Conn) (err error) {
		drops, err = tunnelfilter.ReadDrops(conn)
		return err
	})
	return drops
}

// waitOutput waits until a script's output holds text, or no longer does.
func waitOutput(t *testing.T, node *lab.Node, script, text string, present bool) {
	t.Helper()
	lab.Eventually(t, func() error {
		output, _ := node.Exec("sh", "-c", script)
		if strings.Contains(output, text) != present {
			return fmt.Errorf("%s: %q present: want %t, in:\n%s", script, text, present, output)
		}
		return nil
	})
}
