package cni_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"twill/internal/lab"
)

// Multus is a runtime to the plugins: it adds the default network as eth0 and each
// attachment as net1, net2 and so on, under the pod's one container ID. It passes an
// annotation's "ips" and "mac" both as capabilities and in CNI_ARGS, and deletes in reverse.
func TestTheCallsOfMultus(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	outside := n.connect()
	base := n.newPod(hostPort(8080)...)
	base.Args = [][2]string{{"IgnoreUnknown", "true"}, {"K8S_POD_NAMESPACE", "shop"}, {"K8S_POD_NAME", "cart"}, {"K8S_POD_INFRA_CONTAINER_ID", base.ContainerID}}
	lan, storage := base.withInterface("net1").withoutPorts(), base.withInterface("net2").withoutPorts()
	lan.CapabilityArgs = map[string]any{"ips": []string{"192.168.7.50/24"}, "mac": someMAC}
	lan.Args = append(lan.Args, [2]string{"IP", "192.168.7.50/24"}, [2]string{"MAC", someMAC})
	networks := []struct {
		pod     *pod
		name    string
		plugins []string
	}{
		{base, "cbr0", []string{flannelWithPorts}},
		{lan, "lan", []string{
			`{"type": "macvlan", "master": "eth0", "capabilities": {"ips": true}, "ipam": {"type": "static", "routes": [{"dst": "198.51.100.0/24", "gw": "192.168.7.1"}]}}`,
			`{"type": "tuning", "capabilities": {"mac": true}}`,
		}},
		{storage, "storage", []string{bridgeWith(bothRanges)}},
	}
	do := func(i int, command func(*pod) error) {
		t.Helper()
		n.network, n.plugins = networks[i].name, networks[i].plugins
		must(t, command(networks[i].pod))
	}
	for i := range networks {
		do(i, (*pod).add)
	}
	wantText(t, base.Sh("ip link show net1; ip route"), someMAC, "default via 10.244.1.1 dev eth0", "198.51.100.0/24 via 192.168.7.1 dev net1", "10.9.0.0/24 dev net2")
	wantEqual(t, "the source on the LAN", base.WaitDial("tcp", outside.Echo(lab.IPv4)).String(), "192.168.7.50")
	for i := len(networks) - 1; i >= 0; i-- {
		n.WaitDial("tcp", localhost(8080))
		do(i, (*pod).check)
		do(i, (*pod).del)
	}
	wantNoText(t, base.Sh("ip link"), "eth0", "net1", "net2")
	n.wantClean()
}

func TestStaticAnswersAsTheReferenceDoes(t *testing.T) {
	t.Parallel()
	n := newNode(t)
	p := n.newPod()
	const listed = `"ipam": {"addresses": [{"address": "10.9.0.7/24", "gateway": "10.9.0.1"}, {"address": "fd09::7/64"}], "routes": [{"dst": "0.0.0.0/0"}], "dns": {"domain": "example"}}`
	for _, test := range []struct{ keys, args, want string }{
		{listed, "", "10.9.0.7/24"},
		{listed, "IP=10.8.0.7/24,10.7.0.7/24;GATEWAY=10.7.0.1", `"gateway":"10.7.0.1"`},
		{listed + `, "args": {"cni": {"ips": ["10.6.0.7/24"]}}`, "IP=10.8.0.7/24", "10.6.0.7/24"},
		{listed + `, "args": {"cni": {"ips": ["10.6.0.7/24"]}}, "runtimeConfig": {"ips": ["10.5.0.7/24"]}`, "", "10.5.0.7/24"},
		{listed + `, "cniVersion": "0.2.0"`, "", `"ip4"`},
		{listed + `, "cniVersion": "0.2.0"`, "IP=10.8.0.7/24", "refused"},
		{`"ipam": {"addresses": [{"address": "10.9.0.7"}]}`, "", "refused"},
		{`"ipam": {}`, "IP=10.8.0.7/24;GATEWAY=router", "refused"},
	} {
		answer := func(use func(...string)) string {
			use("static")
			cmd := p.command("static", "ADD", fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "lan", %s}`, test.keys))
			cmd.Env = append(cmd.Env, "CNI_ARGS="+test.args)
			var output strings.Builder
			if cmd.Stdout = &output; n.Do(cmd.Run) != nil {
				return "refused"
			}
			var result map[string]json.RawMessage
			must(t, json.Unmarshal([]byte(output.String()), &result))
			text, err := json.Marshal(result)
			must(t, err)
			return string(text)
		}
		got := answer(n.useTwill)
		wantText(t, got, test.want)
		wantEqual(t, "the answer to "+test.keys+test.args, got, answer(n.useReference))
	}
}
