package bgp

import (
	"cmp"
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"twill/internal/job"
	"twill/internal/model"
	"twill/internal/subsystem"
	"twill/subnet"
)

const oneRouter = `"ASN": 64512, "Peers": [{"Address": "192.0.2.1", "ASN": 65000}]`

var testLinks = model.Segments{
	{Range: netip.MustParsePrefix("192.0.2.0/24"), Interface: "eth0"},
	{Range: netip.MustParsePrefix("2001:db8::/64"), Interface: "eth0"},
}

func setupOf(options, annotated string) (setup, error) {
	keys := subnet.ReadKeys("Backend", []byte("{"+options+"}"))
	s, err := readOptions(keys).setupFor(model.Node{
		Underlay: [2]model.Underlay{{Address: netip.MustParseAddr("192.0.2.11")}},
		Segments: testLinks, Annotations: map[string]string{annotation: annotated},
	})
	return s, cmp.Or(keys.Err(), err)
}

func TestAnAnnotationReplacesOnlyTheKeysThatItHas(t *testing.T) {
	usual := []router{{netip.MustParseAddr("192.0.2.1"), 65000}}
	for annotated, want := range map[string]peering{
		``:                                  {64512, usual},
		"\uFEFF{\r\n\"asn\": 4200000000}\n": {4200000000, usual},
		`{"Peers": [{"Address": "192.0.2.2", "ASN": 1}]}`: {64512, []router{{netip.MustParseAddr("192.0.2.2"), 1}}},
	} {
		if s, err := setupOf(oneRouter, annotated); err != nil || !reflect.DeepEqual(s.peering, want) {
			t.Errorf("%q gives %v, %v; want %v", annotated, s.peering, err, want)
		}
	}
}

func TestMistakesAreNamed(t *testing.T) {
	for _, test := range []struct{ options, annotated, want string }{
		{``, ``, "no AS number"},
		{`"ASN": 64512`, ``, "no router"},
		{`"ASN": 0`, ``, "Backend.ASN: 0 is reserved"},
		{`"ASN": "64512"`, ``, "Backend.ASN: want a whole number"},
		{`"Peers": [{"ASN": 1}]`, ``, "Backend.Peers[0].Address"},
		{`"Peers": [{"Address": "fe80::1", "ASN": 1}]`, ``, "link-local"},
		{`"Peers": [{"Address": "192.0.2.1"}]`, ``, "Backend.Peers[0].ASN: missing"},
		{`"Peers": [{"Address": "192.0.2.1", "ASN": 1}, {"Address": "::ffff:192.0.2.1", "ASN": 2}]`, ``, "listed twice"},
		{`"Peers": [` + strings.Repeat("{},", maxRouters) + `{}]`, ``, "more than 64 routers"},
		{`"ASN": 1, "Peers": [{"Address": "2001:db8::1", "ASN": 1}]`, ``, "no IPv6 address"},
		{`"Communities": ["65536:1"]`, ``, "not a community"},
		{`"HoldTime": 2`, ``, "Backend.HoldTime"},
		{`"RestartTime": 4096`, ``, "Backend.RestartTime"},
		{oneRouter + `, "PasswordFile": "/"`, ``, "not a file"},
		{oneRouter, `65001`, "want a JSON object"},
		{oneRouter, `{"Peer": []}`, `the nearest known key is "Peers"`},
		{oneRouter, `{"Peers": []}`, "no router"},
		// Whoever may annotate a Node may not choose which of its files is read.
		{oneRouter, `{"PasswordFile": "/etc/shadow"}`, `unknown key "PasswordFile"`},
	} {
		if _, err := setupOf(test.options, test.annotated); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("{%.80s} with the annotation %q: got %v, want %q", test.options, test.annotated, err, test.want)
		}
	}
}

func TestCommunities(t *testing.T) {
	s, err := setupOf(oneRouter+`, "Communities": ["1:2", "No-Export", "1:2:3"]`, "")
	if c := s.communities; err != nil || !reflect.DeepEqual(c.standard, []uint32{0x00010002, 0xFFFFFF01}) || len(c.large) != 1 || c.large[0].String() != "1:2:3" {
		t.Errorf("got %v, %v", c, err)
	}
}

func TestAPasswordIsReadWholeOrRefusedUnquoted(t *testing.T) {
	path := filepath.Join(t.TempDir(), "password")
	rapid.Check(t, func(t *rapid.T) {
		password := rapid.StringMatching(`s3cret[!-~]{0,100}`).Draw(t, "password")
		before := rapid.SampledFrom([]string{"", "\uFEFF", "\n"}).Draw(t, "before")
		after := rapid.SampledFrom([]string{"", "\n", "\r\n\r\n", "\nmore"}).Draw(t, "after")
		if err := os.WriteFile(path, []byte(before+password+after), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := readPassword(path)
		if len(password) <= 80 && after != "\nmore" {
			if got != password {
				t.Fatalf("got %q, %v", got, err)
			}
		} else if err == nil || strings.Contains(err.Error(), "s3cret") {
			t.Fatalf("got %q, %v; want an error without the password", got, err)
		}
	})
}

func TestBadSettingsKeepNoLostSubnetAnnounced(t *testing.T) {
	d := New(subnet.ReadKeys("Backend", []byte("{"+oneRouter+"}"))).(*bgp)
	ended, cancel := context.WithCancel(t.Context())
	cancel() // No speaker is needed.
	_, _ = d.Start(subsystem.Env{Jobs: job.NewRunner(ended, func() {})})
	held := [2]netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")}
	for _, step := range []struct {
		annotated string
		unleased  bool
		want      [2]netip.Prefix
	}{{"", false, held}, {"rack 7", false, held}, {"rack 7", true, [2]netip.Prefix{}}} {
		err := d.Sync(&model.Pass{Unleased: step.unleased, Node: model.Node{
			Underlay: [2]model.Underlay{{Address: netip.MustParseAddr("192.0.2.11")}},
			Subnets:  held, Annotations: map[string]string{annotation: step.annotated},
		}})
		if s := d.latest.Load().setup; (err == nil) != (step.annotated == "") || s.subnets != step.want || len(s.routers) != 1 {
			t.Errorf("%+v announces %v to %v, with the error %v", step, s.subnets, s.routers, err)
		}
	}
}
