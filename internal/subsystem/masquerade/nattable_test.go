package masquerade

import (
	"testing"

	"twill/internal/linux/xtables"
	"twill/subnet"
)

func TestWhatMayExempt(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]bool{
		"-d 192.0.2.0/24 -j ACCEPT":                       true,
		"-o wg0 -j RETURN":                                true,
		"-m policy --dir out --pol ipsec -j ACCEPT":       true,
		"-m addrtype ! --dst-type LOCAL -j IP-MASQ-AGENT": true,
		"-s 192.168.0.0/16 -j ACCEPT":                     true,
		"-s 10.244.0.0/16 -j ACCEPT":                      true,
		"-s 192.168.0.0/16 ! -d 192.0.2.0/24 -j RETURN":   true,
		"-g KUBE-POSTROUTING":                             true,
		"-j KUBE-POSTROUTING":                             false,
		"-o eth0":                                         false,
		"-s 172.17.0.0/16 ! -o docker0 -j MASQUERADE":     false,
		"-s 192.168.122.0/24 -d 224.0.0.0/24 -j RETURN":   false,
		"-s 10.244.0.0/16 -d 10.244.0.0/16 -j RETURN":     false,
		"! -s 10.244.0.0/16 -d 10.244.1.0/24 -j RETURN":   false,
		"-j FLANNEL-POSTRTG":                              false,
	} {
		rule := xtables.ParseChain([]string{"-A POSTROUTING " + text}).Rules[0]
		if got := mayExempt(rule, subnet.Networks{prefix("10.244.0.0/16")}); got != want {
			t.Errorf("%s: got %t", text, got)
		}
	}
}
