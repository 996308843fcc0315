package overlay

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"twill/internal/lab"
)

// footprint prints all that an agent could change on a node.
const footprint = `ls /sys/class/net
ip -4 addr; ip -4 route show table all; nft list ruleset
grep . /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding
find /run /var/lib /sys/fs/bpf -xdev ! -path '/run/.*'`

func TestMistakeGetsOneLineAndChangesNothing(t *testing.T) {
	t.Parallel()
	c := lab.New(t)
	n := c.AddNode(lab.NodeOptions{Stopped: true})
	args, env := n.Agent.Args, n.Agent.Env
	before, version := n.Run("sh", "-ec", footprint), n.Object().ResourceVersion

	for _, mistake := range []struct {
		config     string
		flags, env []string
		says       []string
	}{
		{config: "{\n\"Network\": \"10.244.0.0/16\",\n}", says: []string{"line 3", "correct the JSON"}},
		{config: " ", says: []string{"empty", "write {}"}},
		{config: `{"Network": "10.244.0.0"}`, says: []string{"Network", "10.244.0.0"}},
		{config: `{"Network": "fd00:244::/48"}`, says: []string{"Network", "put it in IPv6Network"}},
		{config: `{"Network": "10.244.0.0/16", "EnableIPv6": true}`, says: []string{"IPv6Network", "set it"}},
		{config: `{"Backend": {"Type": "vxlna"}}`, says: []string{"Backend.Type", "vxlna", "vxlan"}},
		{config: `{"Backend": {"Type": "vxlan", "VNI": "one"}}`, says: []string{"Backend.VNI", "number"}},
		{config: `{"Backend": {"Type": "vxlan", "Port": 70000}}`, says: []string{"Backend.Port", "65535"}},
		{flags: []string{"--net-config-path=/etc/absent.json"}, says: []string{"/etc/absent.json", "--net-config-path"}},
		{flags: []string{"--ip-mask"}, says: []string{"--ip-mask", "--ip-masq"}},
		{flags: []string{"--public-ip=fd00::1"}, says: []string{"--public-ip", "IPv4 address"}},
		{flags: []string{"--iface-regex=eth("}, says: []string{"--iface-regex", "regular expression"}},
		{flags: []string{"--healthz-port=99999"}, says: []string{"--healthz-port", "65535"}},
		{flags: []string{"--kubeconfig-file=/etc/absent"}, says: []string{"/etc/absent", "--kubeconfig-file"}},
		{flags: []string{"--kube-annotation-prefix=no spaces"}, says: []string{"--kube-annotation-prefix"}},
		{env: []string{"FLANNELD_IPTABLES_FORWARD_RULES=maybe"}, says: []string{"FLANNELD_IPTABLES_FORWARD_RULES", "true or false"}},
		{env: []string{"NODE_NAME="}, says: []string{"NODE_NAME"}},
	} {
		n.WriteFile(lab.NetConfPath, cmp.Or(mistake.config, c.NetConf()))
		if mistake.config != "" {
			mistake.says = append(mistake.says, lab.NetConfPath)
		}
		n.Agent.Args, n.Agent.Env = slices.Concat(args, mistake.flags), slices.Concat(env, mistake.env)
		n.Agent.Launch()
		status, said := n.Agent.Wait(), n.Agent.Log()
		if status != 1 || strings.Count(said, "\n") != 1 || !lineWith(said, mistake.says...) {
			t.Errorf("want status 1 and one line with %q; got status %d and:\n%s", mistake.says, status, said)
		}
	}
	want(t, "the node", n.Run("sh", "-ec", footprint), before)
	want(t, "the Node's version", n.Object().ResourceVersion, version)

	n.Agent.Args, n.Agent.Env = args, env
	n.Agent.Start()
	if n.Run("sh", "-ec", footprint) == before {
		t.Error("the footprint misses what a working agent does")
	}
}
