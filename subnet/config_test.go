package subnet_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"twill/subnet"
)

func parse(t rapid.TB, text string) *subnet.Config {
	t.Helper()
	config, err := subnet.ParseConfig("net-conf.json", []byte(text))
	if err != nil {
		t.Fatalf("ParseConfig(%q): %v", text, err)
	}
	return config
}

func TestConfigNetworks(t *testing.T) {
	for text, want := range map[string]string{
		`{}`:              "",
		`{"Network": ""}`: "",
		`{"Network": "10.42.0.0/16", "EnableIPv6": false, "EnableIPv4": true, "IPv6Network": "::/0"}`:   "10.42.0.0/16",
		`{"Network": "0.0.0.0/0", "EnableIPv6": true, "EnableIPv4": false, "IPv6Network": "fd00::/56"}`: "fd00::/56",
		`{"Network": "10.1.0.0/16", "IPv6Network": "<nil>", "IPv6SubnetLen": 200, "SubnetMin": "none"}`: "10.1.0.0/16",
		`{"EnableIPv6": false, "IPv6Network": "::/0"}`:                                                  "",
		`{"Network": null}`:                                                          "",
		`{"Network": "10.244.0.0/16"}`:                                               "10.244.0.0/16",
		`{"Network": "10.244.3.1/16"}`:                                               "10.244.0.0/16",
		`{"Network": ["10.1.0.0/16", "10.2.0.0/16"]}`:                                "10.1.0.0/16,10.2.0.0/16",
		`{"Network": "10.1.0.0/16, 10.2.0.0/16"}`:                                    "10.1.0.0/16,10.2.0.0/16",
		`{"Network": "10.1.0.0/16", "Networks": ["10.1.0.0/16", "10.2.0.0/16"]}`:     "10.1.0.0/16,10.2.0.0/16",
		`{"Network": "10.1.0.0/16", "IPv6Network": "fd00::/56"}`:                     "10.1.0.0/16",
		`{"Network": "10.1.0.0/16", "IPv6Network": "fd00::/56", "EnableIPv6": true}`: "10.1.0.0/16,fd00::/56",
		`{"IPv6Network": "fd00::/56", "EnableIPv6": true, "EnableIPv4": false}`:      "fd00::/56",
	} {
		if got := parse(t, text).Networks.String(); got != want {
			t.Errorf("%s has networks %q, want %q", text, got, want)
		}
	}
}

func TestConfigErrorsNameTheFileTheKeyAndTheCure(t *testing.T) {
	for text, want := range map[string]string{
		" \r\n":                                    "it is empty; write {}",
		"{\n\"Network\": \"10.0.0.0/8\",\n}":       "line 3: ",
		"\xff\xfe{\x00}\x00":                       "save it as UTF-8",
		`[]`:                                       "want a JSON object",
		`{"Network": "10.244.0.0/33"}`:             `Network: "10.244.0.0/33" is not an address range; write it like`,
		`{"Network": "10.244.0.0"}`:                "Network: 10.244.0.0/32 cannot be a pod network",
		`{"Network": "0.0.0.0/0"}`:                 "Network: 0.0.0.0/0 cannot be a pod network",
		`{"Network": 7}`:                           "Network: want a range in quotes",
		`{"Network": "fd00::/56"}`:                 "Network: fd00::/56 is an IPv6 range; put it in IPv6Network",
		`{"Network": "10.0.0.0/8,10.1.0.0/16"}`:    "Network: 10.1.0.0/16 overlaps 10.0.0.0/8",
		`{"Network": "10.0.0.0/8", "network": ""}`: "Network: given twice",
		`{"Network": "10.0.0.0/8", "Network": "10.1.0.0/16"}`:           "Network: given twice",
		`{"Network": "10.0.0.0/8", "EnableIPv6": true}`:                 "IPv6Network: missing; set it, or set EnableIPv6 to false",
		`{"EnableIPv4": false, "EnableIPv6": false}`:                    "EnableIPv4: both families are off",
		`{"EnableIPv4": false, "IPv6Network": "fd00::/56"}`:             "EnableIPv4: both families are off",
		`{"IPv6Network": "fd00::/56"}`:                                  "Network: missing",
		`{"EnableIPv6": "true"}`:                                        "EnableIPv6: want true or false, without quotes",
		`{"Backend": "vxlan"}`:                                          "Backend: want a JSON object",
		`{"Backend": {"Type": 1}}`:                                      "Backend.Type: want text",
		`{"NoMasquerade": "` + strings.Repeat("10.0.0.1,", 2000) + `"}`: "NoMasquerade: more than 1024 ranges",
		`{"a": ` + strings.Repeat("[", 20000):                           "line 1: ",
		strings.Repeat(" ", 2<<20):                                      "larger than",
	} {
		_, err := subnet.ParseConfig("net-conf.json", []byte(text))
		if got := fmt.Sprint(err); !strings.HasPrefix(got, "net-conf.json: ") || !strings.Contains(got, want) || strings.Contains(got, "\n") {
			t.Errorf("%.60q: got %q, want one line with %q", text, got, want)
		}
	}
}

func TestConfigWarnings(t *testing.T) {
	got := parse(t, `{"Network": "10.0.0.0/8", "IPv6Network": "fd00::/56", "SubnetLength": 24, "EnableNFTables": true}`).Warnings
	want := []string{
		"IPv6Network is ignored until EnableIPv6 is true",
		`unknown key "SubnetLength" is ignored; the nearest known key is "SubnetLen"`,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestCompleteTakesTheFamiliesThatAreEnabled(t *testing.T) {
	dual, _ := subnet.ParseNetworks("fd00::/56,10.1.0.0/16")
	for text, want := range map[string]string{
		`{}`: "10.1.0.0/16,fd00::/56", `{"EnableIPv6": false}`: "10.1.0.0/16", `{"EnableIPv4": false}`: "fd00::/56",
	} {
		if config, err := parse(t, text).Complete(dual); err != nil || config.Networks.String() != want {
			t.Errorf("%s: got %v, %v, want %s", text, config, err, want)
		}
	}
	if _, err := parse(t, `{"EnableIPv6": true}`).Complete(dual.Of(subnet.IPv4)); err == nil {
		t.Error("IPv6 was required, and the cluster has none, yet there is no error")
	}
}

func drawNetwork(t *rapid.T, family subnet.Family) netip.Prefix {
	size := [...]int{4, 16}[family]
	raw := rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "address")
	raw[0] |= 1 // Never an IPv4 address in IPv6 form.
	addr, _ := netip.AddrFromSlice(raw)
	return netip.PrefixFrom(addr, rapid.IntRange(8, addr.BitLen()-2).Draw(t, "bits")).Masked()
}

func TestConfigReadsTheSameHoweverItWasSaved(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		v4, v6 := drawNetwork(t, subnet.IPv4), drawNetwork(t, subnet.IPv6)
		text := fmt.Sprintf("{\n\"Network\": %q,\n\"EnableIPv6\": true,\n\"IPv6Network\": %q,\n\"MasqueradeIPv6\": false,\n\"Backend\": {\"Type\": \"Host-GW\"}\n}", v4, v6)
		text = rapid.SampledFrom([]func(string) string{strings.ToLower, strings.Clone}).Draw(t, "case")(text)
		text = strings.ReplaceAll(text, "\n", rapid.SampledFrom([]string{"\n", "\r\n", "\n\n\t", ""}).Draw(t, "line end"))
		config := parse(t, rapid.SampledFrom([]string{"", "\uFEFF"}).Draw(t, "mark")+text)
		got := fmt.Sprint(config.Networks, config.Masquerade, config.BackendType, config.Warnings)
		if want := fmt.Sprint(subnet.Networks{v4, v6}, [2]bool{true, false}, "host-gw", []string{}); got != want {
			t.Fatalf("got %s, want %s", got, want)
		}
	})
}

func TestAnyConfigGivesValidNetworksOrOneLine(t *testing.T) {
	keys := rapid.SampledFrom([]string{"Network", "IPv6Network", "Networks", "EnableIPv4", "EnableIPv6", "SubnetLen", "SubnetMin", "Backend", "x\ny"})
	values := rapid.SampledFrom([]json.RawMessage{
		[]byte(`true`), []byte(`false`), []byte(`null`), []byte(`-1`), []byte(`1e99`), []byte(`{}`), []byte(`[[]]`), []byte(`"a\nb"`),
		[]byte(`"10.0.0.0/8"`), []byte(`"10.1.0.0/16"`), []byte(`"fd00::/8"`), []byte(`["fd00::/56","10.0.0.0/9"]`),
	})
	rapid.Check(t, func(t *rapid.T) {
		text, _ := json.Marshal(rapid.MapOfN(keys, values, 0, 4).Draw(t, "config"))
		config, err := subnet.ParseConfig("f", text)
		if err != nil {
			if strings.Contains(err.Error(), "\n") {
				t.Fatalf("the error has several lines: %q", err)
			}
			return
		}
		for i, network := range config.Networks {
			for _, earlier := range config.Networks[:i] {
				if network.Overlaps(earlier) {
					t.Fatalf("%s gives overlapping networks %s", text, config.Networks)
				}
			}
		}
	})
}
