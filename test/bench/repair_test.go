package bench

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"twill/internal/lab"
)

// BenchmarkRepair times each fault from the command that causes it until a new
// connection passes again. Flannel is left out: it mends few of these at all.
func BenchmarkRepair(b *testing.B) {
	c := lab.New(b)
	nodes := c.AddNodes(2)
	n, peer := nodes[0], nodes[1]
	pod, remote := n.AddPod(), peer.AddPod()
	// Both kinds of iptables close FORWARD, as Docker does.
	n.Sh("iptables-nft -P FORWARD DROP; iptables-legacy -P FORWARD DROP")
	overlay, outside := remote.Echo(lab.IPv4), c.Outside.Echo(lab.IPv4)
	host := 100

	for _, fault := range []struct {
		name   string
		script func() string
		to     netip.AddrPort
	}{
		{"routes flushed", always("ip route flush proto 116"), overlay},
		{"neighbours flushed", always("ip neigh flush dev flannel.1 nud all"), overlay},
		{"device set down", always("ip link set flannel.1 down"), overlay},
		{"device deleted", always("ip link del flannel.1"), overlay},
		{"forwarding turned off", always("echo 0 > /proc/sys/net/ipv4/ip_forward"), overlay},
		{"nft iptables flushed", always("iptables-nft -F"), overlay},
		{"legacy iptables flushed", always("iptables-legacy -F"), overlay},
		{"nftables flushed", always("nft flush ruleset"), outside},
		{"node's address changed", func() string {
			host++
			return fmt.Sprintf("ip -4 addr flush dev eth0; ip addr add %s/24 dev eth0; ip route add default via %s",
				c.Underlay.Addr(lab.IPv4, host), c.Underlay.Gateway(lab.IPv4))
		}, overlay},
	} {
		results := Compare(b, 5, Subject{Twill, func() Sample {
			pod.WaitDial("udp", fault.to)
			script := fault.script()
			return Sample{fault.name: Millis(func() {
				n.Sh("%s", script)
				err := errors.ErrUnsupported
				for end := time.Now().Add(lab.Patience); err != nil && time.Now().Before(end); time.Sleep(time.Millisecond) {
					_, err = pod.DialWithin(5*time.Millisecond, "udp", fault.to)
				}
				if err != nil {
					b.Fatalf("%s: never repaired: %v", fault.name, err)
				}
			})}
		}})
		results.Report(fault.name, "ms", Under(1000))
		n.Agent.Restart() // So many repairs in a row would look like a fight.
	}
}

func always(script string) func() string { return func() string { return script } }
