package install

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/google/go-cmp/cmp"

	"twill/deploy"
)

func TestDefaultConflistIsTheManifests(t *testing.T) {
	compact := func(text string) string { return strings.Join(strings.Fields(text), "") }
	if !strings.Contains(compact(string(deploy.Manifest)), compact(DefaultConflist)) {
		t.Errorf("the manifest does not hold\n%s", DefaultConflist)
	}
}

func TestConflistAsPeopleSaveIt(t *testing.T) {
	want, err := libcni.NetworkConfFromBytes([]byte(DefaultConflist))
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		DefaultConflist,
		"\uFEFF" + strings.ReplaceAll(DefaultConflist, "\n", "\r\n\r\n"),
		strings.NewReplacer("name", "Name", "cniVersion", "CNIVersion", "plugins", "PLUGINS").Replace(DefaultConflist),
	} {
		conflist, err := ParseConflist([]byte(text))
		if err != nil || len(conflist.Warnings) > 0 {
			t.Fatalf("%q: %v, warnings %q", text, err, conflist.Warnings)
		}
		got, err := libcni.NetworkConfFromBytes(conflist.text)
		if err != nil {
			t.Fatalf("%q: %v", text, err)
		}
		if got.Name != want.Name || got.CNIVersion != want.CNIVersion || !cmp.Equal(got.Plugins[0].Bytes, want.Plugins[0].Bytes) {
			t.Errorf("%q reads as %s", text, got.Bytes)
		}
	}
}

func TestBadConflistIsRefusedByKey(t *testing.T) {
	for text, want := range map[string]string{
		`[]`:                                 "want a JSON object",
		`{"plugins": [{"type": "flannel"}]}`: "name:",
		`{"name": "a", "cniVersion": "1.0", "plugins": [{"type": "flannel"}]}`: "cniVersion:",
		`{"name": "a", "type": "flannel"}`:                                     "plugins:",
		`{"name": "a", "plugins": [{"type": "flannel"}, {}]}`:                  "plugins[1].type",
		`{"name": "a", "disableCheck": 7, "plugins": [{"type": "flannel"}]}`:   "disableCheck",
	} {
		if _, err := ParseConflist([]byte(text)); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestEntryIsJudgedAsThePluginWillGetIt(t *testing.T) {
	for _, plugin := range []string{
		`{"type": "flannel", "delegate": {"mtu": 1400.0}}`,
		`{"type": "flannel", "delegate": {"mtu": null}}`,
		`{"type": "bridge", "capabilities": {"ipRanges": true}, "ipam": {"type": "host-local"}}`,
	} {
		c, err := ParseConflist([]byte(`{"name": "a", "cniVersion": "1.0.0", "plugins": [` + plugin + `]}`))
		if err := errors.Join(err, c.CheckPlugins(t.Context(), BinDir{Path: t.TempDir(), Installing: true})); err != nil {
			t.Errorf("%s: %v", plugin, err)
		}
	}
}
