package forward

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"twill/internal/linux/xtables"
	"twill/subnet"
)

// listing reads chains from the lines of `iptables -S`.
func listing(lines ...string) xtables.Reader {
	return func(name string) (xtables.Chain, error) {
		var own []string
		for _, line := range lines {
			if strings.Fields(line)[1] == name {
				own = append(own, line)
			}
		}
		if len(own) == 0 {
			return xtables.Chain{}, errors.New("no such chain")
		}
		return xtables.ParseChain(own), nil
	}
}

func TestWhereForwardIsOpened(t *testing.T) {
	t.Parallel()
	const (
		from = `-A FORWARD -s 10.244.0.0/16 -m comment --comment "twill pod traffic" -j ACCEPT`
		to   = `-A FORWARD -d 10.244.0.0/16 -m comment --comment "twill pod traffic" -j ACCEPT`
		host = "-A FORWARD -d 10.244.3.0/24 -j DROP"
	)
	type counts struct{ Position, Inserted, Unreachable, Removed int }
	for name, test := range map[string]struct {
		lines []string
		want  counts
	}{
		"after the host's rules":        {[]string{host}, counts{1, 2, 0, 0}},
		"already open":                  {[]string{from, host, to}, counts{3, 0, 0, 0}},
		"before a REJECT":               {[]string{host, `-A FORWARD -m comment --comment "-s" -j REJECT --reject-with icmp-host-prohibited`}, counts{1, 2, 0, 0}},
		"before a closed chain":         {[]string{"-A FORWARD -j LOG", "-A FORWARD -g last", "-A last -p tcp -j ACCEPT", "-A last -j DROP"}, counts{1, 2, 0, 0}},
		"after a chain that may return": {[]string{"-A FORWARD -j user", "-A user -i eth1 -j RETURN", "-A user -j DROP"}, counts{1, 2, 0, 0}},
		"in Flannel's place":            {[]string{"-A FORWARD -j FLANNEL-FWD", host}, counts{0, 2, 0, 0}},
		"from behind a DROP":            {[]string{from, "-A FORWARD -j DROP", to}, counts{1, 1, 1, 0}},
		"once":                          {[]string{from, to, to}, counts{3, 0, 0, 1}},
		"for a new network":             {[]string{strings.Replace(from, "244", "9", 1), to}, counts{2, 1, 0, 1}},
	} {
		read := listing(test.lines...)
		chain, _ := read("FORWARD")
		networks := subnet.Networks{netip.MustParsePrefix("10.244.0.0/16")}
		e := planEdit(chain, read, networks, accepting(networks))
		if diff := cmp.Diff(test.want, counts{e.position, len(e.insert), len(e.unreachable), len(e.remove)}); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
