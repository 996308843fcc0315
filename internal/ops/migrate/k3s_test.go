package migrate

import (
	"strings"
	"testing"

	"twill/subnet/kube"
)

func TestNetConfIsWhatK3sGivesItsFlannel(t *testing.T) {
	for _, c := range []struct{ backend, args, want string }{
		{"vxlan", "server", `{"Backend":{"Type":"vxlan"},"MasqueradeIPv6":false}`},
		{"host-gw", "server --flannel-ipv6-masq --debug", `{"Backend":{"Type":"host-gw"},"MasqueradeIPv6":true}`},
		{"wireguard", "server --flannel-ipv6-masq false", `{"Backend":{"PersistentKeepaliveInterval":25,"Type":"wireguard"},"MasqueradeIPv6":false}`},
		{"extension", "server", "depends on programs on the host"},
		{"vxlan", "server --flannel-conf=/etc/own.json", "--net-conf"},
	} {
		s := new(survey)
		got := string((&k3sFlannel{backend: c.backend, server: kube.Args(strings.Fields(c.args))}).netConf(s).bytes())
		if len(s.obstacles) > 0 {
			got = s.obstacles[0]
		}
		if !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}
