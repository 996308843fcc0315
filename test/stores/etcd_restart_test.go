package stores

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
)

// An agent that has come up from its disk first gets etcd's list, and only then
// its lease. Behind NAT, it cannot even tell its own lease from a peer's meanwhile.
func TestEtcdThatIsSlowAtARestartCausesNoFalseAlarm(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack})
	for _, flags := range [][]string{nil, {"--public-ip=203.0.113.7", "--public-ipv6=2001:db8::7"}} {
		node := c.AddNode(lab.NodeOptions{Flags: flags})
		pod := node.AddPod()
		node.Agent.Stop()
		c.Etcd.Signal(unix.SIGSTOP)
		node.Agent.Launch()
		node.Agent.WaitLog("msg=leased")
		c.Etcd.Signal(unix.SIGCONT)
		node.Agent.WaitReady()
		lab.Reach(t, pod, c.Outside)
		if log := node.Agent.Log(); strings.Contains(log, "msg=repaired") || strings.Contains(log, "skipped") {
			t.Errorf("with the flags %q, the agent found fault with a sound node:\n%s", flags, log)
		}
	}
}

// As after a power cut: the host is back before etcd, and DHCP gave it another address.
func TestEtcdOutageAndANewAddressCostNoSubnet(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	node := c.AddNode()
	held := node.Subnet(lab.IPv4)
	node.Agent.Kill()
	c.Etcd.Kill()
	node.Sh("ip addr flush dev eth0; ip addr add %s/24 dev eth0; ip route add default via %s", c.Underlay.Addr(lab.IPv4, 99), c.Underlay.Gateway(lab.IPv4))
	node.Agent.Launch()
	node.Agent.WaitLog("msg=leased")
	c.Etcd.Start()
	node.Agent.WaitReady()
	expect(t, "the subnet", node.Subnet(lab.IPv4), held)
}

// A host that came up from its disk meets the new configuration while it runs
// the old. So it never asks for its lease, and nothing takes that away either.
func TestEtcdChangeThatIsRefusedLeavesTheBackendRunning(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack, Backend: "udp"})
	nodes := c.AddNodes(2)
	a, b := nodes[0], nodes[1]
	held := fmt.Sprint(a.SubnetEnv())
	_, err := c.Etcd.Client.Put(t.Context(), lab.EtcdPrefix+"/config", strings.Replace(c.NetConf(), `"udp"`, `"ipip"`, 1))
	must(t, err)

	a.Agent.Stop()
	a.Sh("ip route add unreachable %s", c.Outside.IP(lab.IPv4))
	a.Agent.Launch()
	a.Agent.WaitLog("msg=leased")
	a.Sh("ip route del unreachable %s", c.Outside.IP(lab.IPv4))
	a.Agent.WaitLog("the ipip backend carries only IPv4")
	lab.Mesh(t, a.AddPod(), b.AddPod())

	outages := func() int { return strings.Count(a.Agent.Log(), "check --etcd-endpoints") }
	before := outages()
	c.Etcd.Kill()
	lab.Eventually(t, func() error {
		if outages() == before {
			return fmt.Errorf("%s has not noticed the outage", a)
		}
		return nil
	})
	a.Sh("rm -f %s", lab.SubnetEnvPath)
	lab.Eventually(t, func() error { _, err := a.ReadFile(lab.SubnetEnvPath); return err })
	expect(t, "subnet.env during an outage", fmt.Sprint(a.SubnetEnv()), held)
}
