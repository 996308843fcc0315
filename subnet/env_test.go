package subnet_test

import (
	"fmt"
	"net/netip"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"twill/subnet"
)

func TestEnvIsWrittenAsFlannelWritesIt(t *testing.T) {
	networks, _ := subnet.ParseNetworks("10.244.0.0/16,fd00::/56,10.1.0.0/16")
	env := subnet.Env{Networks: networks, MTU: 1450, Masquerade: true, Gateways: [2]netip.Prefix{
		subnet.Gateway(netip.MustParsePrefix("10.244.1.0/24")), subnet.Gateway(netip.MustParsePrefix("fd00:0:0:1::/64")),
	}}
	const want = `FLANNEL_NETWORK=10.244.0.0/16,10.1.0.0/16
FLANNEL_SUBNET=10.244.1.1/24
FLANNEL_IPV6_NETWORK=fd00::/56
FLANNEL_IPV6_SUBNET=fd00:0:0:1::1/64
FLANNEL_MTU=1450
FLANNEL_IPMASQ=true
`
	if got := string(env.Marshal()); got != want {
		t.Errorf("got\n%swant\n%s", got, want)
	}
}

func TestEnvSurvivesARoundTripHoweverItWasSaved(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		env := subnet.Env{MTU: rapid.IntRange(576, 65535).Draw(t, "mtu"), Masquerade: rapid.Bool().Draw(t, "masquerade")}
		for _, family := range rapid.SampledFrom([][]subnet.Family{{subnet.IPv4}, {subnet.IPv6}, subnet.Families[:]}).Draw(t, "families") {
			network := drawNetwork(t, family)
			env.Networks, env.Gateways[family] = append(env.Networks, network), subnet.Gateway(network)
		}
		text := strings.ReplaceAll(string(env.Marshal()), "\n", rapid.SampledFrom([]string{"\n", "\r\n", "\n\n", " \n# note\n"}).Draw(t, "line end"))
		if rapid.Bool().Draw(t, "as for a shell") {
			text = regexp.MustCompile(`(FLANNEL\w+)=(\S+)`).ReplaceAllString(text, `export $1="$2"`)
		}
		got, err := subnet.ParseEnv([]byte(rapid.SampledFrom([]string{"", "\uFEFF"}).Draw(t, "mark") + text))
		if err != nil || !reflect.DeepEqual(got, env) {
			t.Fatalf("%q reads as %+v, %v", text, got, err)
		}
	})
}

func TestEnvErrorsNameTheKey(t *testing.T) {
	const sound = "FLANNEL_NETWORK=10.0.0.0/8\nFLANNEL_SUBNET=10.0.1.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n"
	for _, key := range []string{"FLANNEL_NETWORK", "FLANNEL_SUBNET", "FLANNEL_MTU", "FLANNEL_IPMASQ"} {
		for _, value := range []string{"", "garbage"} {
			if _, err := subnet.ParseEnv([]byte(sound + key + "=" + value)); !strings.Contains(fmt.Sprint(err), key) {
				t.Errorf("%s=%s: got %v", key, value, err)
			}
		}
	}
}
