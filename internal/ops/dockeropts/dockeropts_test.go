package dockeropts_test

import (
	"net/netip"
	"os/exec"
	"testing"

	"twill/internal/ops/dockeropts"
	"twill/subnet"
)

var env = subnet.Env{Gateways: [2]netip.Prefix{netip.MustParsePrefix("10.1.74.1/24")}, MTU: 1450, Masquerade: true}

func TestRender(t *testing.T) {
	const (
		bip  = "DOCKER_OPT_BIP=\"--bip=10.1.74.1/24\"\n"
		masq = "DOCKER_OPT_IPMASQ=\"--ip-masq=false\"\n"
		mtu  = "DOCKER_OPT_MTU=\"--mtu=1450\"\n"
		all  = "=\" --bip=10.1.74.1/24 --ip-masq=false --mtu=1450\"\n"
	)
	for name, test := range map[string]struct {
		format  dockeropts.Format
		environ []string
		want    string
	}{
		"both by default": {format: dockeropts.Format{Key: "DOCKER_OPTS"}, want: bip + masq + mtu + "DOCKER_OPTS" + all},
		"combined":        {format: dockeropts.Format{Key: "K", Combined: true}, want: "K" + all},
		"no masquerading": {format: dockeropts.Format{Key: "K", Individual: true, NoMasquerade: true}, want: bip + mtu},
		"its own earlier output": {
			format:  dockeropts.Format{Key: "K", Combined: true},
			environ: []string{"K=-D  --bip=10.1.9.1/24 --dns=192.0.2.1 --ip-masq=false --mtu=1472", "DOCKER_OPT_DNS=--dns=192.0.2.1"},
			want:    "K=\"-D  --bip=10.1.74.1/24 --dns=192.0.2.1 --ip-masq=false --mtu=1450\"\n",
		},
		"earlier options": {
			format: dockeropts.Format{Key: "K", Combined: true, NoMasquerade: true}, environ: []string{"K=-D", "DOCKER_OPT_DNS=--dns=192.0.2.1", "HOME=/"},
			want: "K=\"-D  --bip=10.1.74.1/24 --dns=192.0.2.1 --mtu=1450\"\n",
		},
	} {
		if got, err := test.format.Render(env, test.environ); err != nil || string(got) != test.want {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, test.want)
		}
	}
}

func TestTextStaysText(t *testing.T) {
	const option = "--label=\"$(echo a)\" `echo b` \\"
	text, err := dockeropts.Format{Key: "K"}.Render(env, []string{"DOCKER_OPT_LABEL=" + option})
	if err != nil {
		t.Fatal(err)
	}
	got, err := exec.CommandContext(t.Context(), "sh", "-c", string(text)+`printf %s "$DOCKER_OPT_LABEL"`).Output()
	if err != nil || string(got) != option {
		t.Errorf("a shell read %q, %v; want %q", got, err, option)
	}
	if _, err := (dockeropts.Format{Key: "A;B"}).Render(env, nil); err == nil {
		t.Error("a key that is no variable's name was accepted")
	}
}
