package stores

import (
	"strings"
	"testing"

	"twill/internal/lab"
)

// A host that came up from its disk meets the new configuration while it runs the old.
func TestEtcdChangeThatIsRefusedLeavesTheBackendRunning(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Backend: `{"Type": "udp", "Port": 7001}`})
	nodes := c.AddNodes(2)
	a, b := nodes[0], nodes[1]
	_, err := c.Etcd.Client.Put(t.Context(), lab.EtcdPrefix+"/config", strings.Replace(c.NetConf(), "7001", "7002", 1))
	must(t, err)

	a.Agent.Stop()
	a.Sh("ip route add unreachable %s", c.Outside.IP(lab.IPv4))
	a.Agent.Launch()
	a.Agent.WaitLog("leased")
	a.Sh("ip route del unreachable %s", c.Outside.IP(lab.IPv4))
	a.Agent.WaitLog("Backend.Port is 7002, but the running network uses 7001")
	lab.Mesh(t, a.AddPod(), b.AddPod())
}
