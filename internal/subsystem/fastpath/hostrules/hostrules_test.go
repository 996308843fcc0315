package hostrules

import (
	"errors"
	"strings"
	"testing"
	"time"

	"twill/internal/lab/sandbox"
)

func TestMain(m *testing.M) { sandbox.Main(m) }

// What a case must find: the field, and then the end of its text.
const (
	quota     = "Forwarded a quota"
	rateLimit = "Forwarded a rate limit"
	content   = "Forwarded a match on content"
	endings   = "Young a match on how connections end"
	nothing   = ""
)

func want(t *testing.T, script, finding string, ignored func(*Findings)) {
	t.Helper()
	ns := sandbox.NewNet(t)
	ns.Must(func() error {
		reader, err := Open()
		if err != nil {
			return err
		}
		defer reader.Close()
		if found, _, err := reader.Read([]uint16{8472}); err != nil || found != (Findings{}) {
			t.Errorf("with no rules: %+v, %v", found, err)
		}
		ns.Sh("%s", script)
		found, _, err := reader.Read([]uint16{8472})
		ignored(&found)
		var got []string
		for _, field := range [][2]string{{"Forwarded", found.Forwarded}, {"Tunnelled", found.Tunnelled}, {"Young", found.Young}, {"Unannounced", found.Unannounced}} {
			if _, what, has := strings.Cut(field[1], " has "); has {
				got = append(got, field[0]+" "+what)
			}
		}
		if strings.Join(got, ", ") != finding {
			t.Errorf("%s\ngot %+v, want %q", script, found, finding)
		}
		return err
	})
}

func TestNftablesRules(t *testing.T) {
	t.Parallel()
	const forward, input = "chain c { type filter hook forward priority 0; ", "chain c { type filter hook input priority 0; "
	for rules, finding := range map[string]string{
		forward + "quota over 30 mbytes drop; }":                                     quota,
		"quota q { over 1 mbytes; }; " + forward + "quota name q drop; }":            quota,
		forward + "limit rate over 10 mbytes/second drop; }":                         rateLimit,
		forward + "ct state established,related limit rate 5/second accept; }":       rateLimit,
		forward + "meter m { ip saddr limit rate over 9/second } drop; }":            rateLimit,
		forward + "@th,256,32 0x47455420 drop; }":                                    content,
		forward + "meta length > 1000 drop; }":                                       "Forwarded a match on length",
		forward + "ct bytes > 1000 drop; }":                                          "Forwarded a match on a connection's size",
		"chain d { drop; }; " + forward + "limit rate 5/second jump d; }":            rateLimit,
		"chain d { quota 1 mbytes; }; " + forward + "iifname vmap { x : jump d }; }": quota,
		forward + "ip saddr 10.0.0.1 ct state established accept; quota 1 mbytes; }": quota,

		"chain d { quota 1 mbytes; }; " + forward + "meta l4proto . ct state vmap { tcp . established : jump d }; }": quota,
		forward + "meta l4proto . ct state { tcp . established } quota 1 mbytes; }":                                  quota,

		forward + "ct state new limit rate over 10/second drop; }":                            nothing,
		forward + "ct state { new, invalid } limit rate over 10/second drop; }":               nothing,
		forward + "ct state != established limit rate over 10/second drop; }":                 nothing,
		forward + "tcp flags syn limit rate over 10/second drop; }":                           nothing,
		forward + "tcp flags & (syn|ack) == syn limit rate over 10/second drop; }":            nothing,
		forward + "limit rate 5/minute counter log group 1; }":                                nothing,
		forward + "icmp type echo-request limit rate 5/second accept; }":                      nothing,
		forward + "ct state established,related accept; limit rate 5/second accept; }":        nothing,
		forward + "ct state vmap { established : accept, invalid : drop }; quota 1 mbytes; }": nothing,
		"chain d { limit rate 5/second accept; }; " + forward + "ct state new jump d; }":      nothing,
		"chain unused { quota 1 mbytes drop; }":                                               nothing,
		"chain c { type nat hook prerouting priority 0; numgen random mod 2 0 redirect; }":    nothing,

		forward + "tcp flags rst drop; }":                                                                            endings,
		forward + "tcp flags & (fin|syn|rst|ack) == rst limit rate 1/second accept; }":                               endings,
		forward + "tcp flags & (fin|syn|rst) { fin, syn } counter; }":                                                endings,
		forward + "tcp flags psh drop; }":                                                                            "Forwarded a match on the flag PSH",
		forward + "tcp flags & (fin|syn) == fin|syn drop; tcp flags & (fin|ack) == fin drop; tcp flags == 0 drop; }": nothing,
		forward + "tcp flags != syn ct state new drop; }":                                                            nothing,
		forward + "ct state established accept; tcp flags rst drop; }":                                               nothing,
		"chain c { type filter hook prerouting priority raw; ct zone set 1; }":                                       "Young a conntrack zone",

		"quota q { over 1 mbytes; }; " + forward + `quota name ip saddr map { 10.0.0.1 : "q" } drop; }`:        quota,
		"limit l { rate over 9/second; }; " + forward + `limit name ip saddr map { 10.0.0.1 : "l" } drop; }`:   rateLimit,
		`ct helper h { type "ftp" protocol tcp; }; ` + forward + `ct helper set tcp dport map { 21 : "h" }; }`: "Young a conntrack helper",
		"counter n {}; " + forward + `counter name ip saddr map { 10.0.0.1 : "n" }; }`:                         nothing,
		"counter n {}; " + forward + `counter name ip saddr map { 10.0.0.1 : "n" } accept; quota 1 mbytes; }`:  quota,
		"set s { type ipv4_addr; limit rate over 9/second; }; " + forward + "ip saddr @s drop; }":              rateLimit,
		"set s { type ipv4_addr; counter; limit rate over 9/second; }; " + forward + "ip saddr @s drop; }":     rateLimit,
		"set s { type ipv4_addr; counter; }; " + forward + "ip saddr @s drop; }":                               nothing,

		input + "quota over 1 mbytes drop; }":                     "Tunnelled a quota",
		input + "udp dport 8472 limit rate over 9/second drop; }": "Tunnelled a rate limit",
		input + "udp dport 53 limit rate over 9/second drop; }":   nothing,
		input + "tcp dport 22 limit rate 9/second accept; }":      nothing,

		input + "ct state established accept; udp dport 8472 limit rate over 9/second drop; }":      "Tunnelled a rate limit",
		input + "ct state new udp dport 8472 quota over 1 mbytes drop; }":                           "Tunnelled a quota",
		input + "ct state established accept; udp dport 8472 accept; limit rate 9/second reject; }": nothing,

		`ct helper h { type "ftp" protocol tcp; }; ` + forward + `tcp dport 21 ct helper set "h"; }`:                    "Young a conntrack helper",
		`ct timeout t { protocol tcp; l3proto ip; policy = { established: 9 }; }; ` + forward + `ct timeout set "t"; }`: "Forwarded conntrack timeouts of its own",
		"set s { type ipv4_addr; flags timeout; }; " + forward + "ip saddr @s accept; }":                                "Unannounced a set whose elements come and go by themselves",
		forward + `meta hour "09:00"-"17:00" drop; }`:                                                                   "Unannounced a match on the time",
		forward + "ct mark 1 drop; }": "Unannounced " + mark,
		forward + "ct mark set 1; }":  nothing,
	} {
		want(t, "nft 'table inet host { "+rules+"; }'", finding, func(*Findings) {})
	}
}

func TestTheLastPortThatARuleNames(t *testing.T) {
	t.Parallel()
	scripts := map[string]uint16{}
	for rule, port := range map[string]uint16{
		"udp dport 53": 53, "udp dport 5000-5009": 5009, "udp dport != 5000-5009": 5009, "th dport { 53, 123 }": 123, "udp dport > 1023": 1023,
		"udp sport 53": 0, "tcp dport 8080": 0, "ct state new udp dport 53": 0,
		"udp dport @s": anyPort, "udp dport & 1 == 1": anyPort, "udp sport 67 udp dport 68": anyPort, "udp dport . ip saddr { 53 . 10.0.0.1 }": anyPort,
		"ip saddr . udp dport { 10.0.0.1 . 53 }": anyPort, "meta l4proto udp ct original proto-src 53": anyPort,
	} {
		scripts["nft 'table inet host { set s { type inet_service; }; chain c { type filter hook forward priority 0; "+rule+" drop; }; }'"] = port
	}
	for rule, port := range map[string]uint16{
		"-p udp --dport 53": 53, "-p udp --dport 5000:5009": 5009, "-p udp --dport 1024:": 1024, "-p udp -m multiport --dports 53,7000:7005": 7005,
		"-p udp --sport 53": 0, "-p udp -m multiport --sports 53": 0, "-p tcp --dport 8080": 0, "-p udp -m conntrack --ctorigsrcport 53": anyPort,
	} {
		scripts["iptables-legacy -A FORWARD "+rule+" -j DROP"] = port
	}
	for script, port := range scripts {
		want(t, script, nothing, func(found *Findings) {
			if found.Unannounced = ""; found.LastNamedPort != port {
				t.Errorf("%s: got port %d, want %d", script, found.LastNamedPort, port)
			}
		})
	}
}

func TestANewTableIsFoundAmongManyChains(t *testing.T) {
	t.Parallel()
	ns := sandbox.NewNet(t)
	ns.Sh("(echo add table ip many; seq -f 'add chain ip many c%%g' 2000) | nft -f -")
	ns.Must(func() error {
		reader, err := Open()
		if err != nil {
			return err
		}
		defer reader.Close()
		found, _, err := reader.Read(nil)
		ns.Sh("nft 'table inet host { chain c { type filter hook forward priority 0; quota 1 mbytes; }; }'")
		for start := time.Now(); err == nil && found.Forwarded == ""; time.Sleep(10 * time.Millisecond) {
			if found, _, err = reader.Read(nil); time.Since(start) > time.Minute {
				return errors.New("the quota was never found")
			}
		}
		return err
	})
}

func TestIptablesRules(t *testing.T) {
	t.Parallel()
	for _, program := range []string{"iptables-nft", "iptables-legacy", "ip6tables-legacy"} {
		for rules, finding := range map[string]string{
			"-A FORWARD -m limit --limit 5/s -j ACCEPT":                                              rateLimit,
			"-t mangle -A PREROUTING -j NFQUEUE":                                                     "Forwarded a queue",
			"-N inner; -A inner -j NFQUEUE; -A FORWARD -j inner":                                     "Forwarded a queue",
			"-A FORWARD -m conntrack --ctstate ESTABLISHED -m limit --limit 5/s -j ACCEPT":           rateLimit,
			"-A FORWARD -i x -m conntrack --ctstate ESTABLISHED -j ACCEPT; -A FORWARD -j NFQUEUE":    "Forwarded a queue",
			"-A INPUT -p udp --dport 8472 -m limit --limit 5/s -j ACCEPT":                            "Tunnelled a rate limit",
			"-t raw -A PREROUTING -p tcp --dport 21 -j CT --helper ftp":                              "Young a conntrack helper",
			"-t raw -A PREROUTING -j CT --zone 1":                                                    "Young a conntrack zone",
			"-A FORWARD -p tcp --tcp-flags SYN,ACK,FIN,RST RST -m limit --limit 1/s -j ACCEPT":       endings,
			"-A FORWARD -p tcp --tcp-flags ALL NONE -j DROP; -A FORWARD -p tcp ! --syn -j ACCEPT":    nothing,
			"-t raw -A PREROUTING -j CT --notrack":                                                   nothing,
			"-A FORWARD -m conntrack --ctstate NEW -m limit --limit 5/s -j ACCEPT":                   nothing,
			"-A FORWARD -m conntrack ! --ctstate ESTABLISHED -m limit --limit 5/s -j ACCEPT":         nothing,
			"-A FORWARD -p tcp --syn -m limit --limit 5/s -j ACCEPT":                                 nothing,
			"-A FORWARD -p 132 -m limit --limit 5/s -j ACCEPT":                                       nothing,
			"-A INPUT -p udp --dport 53 -m limit --limit 5/s -j ACCEPT":                              nothing,
			"-N log; -A log -j NFLOG; -A FORWARD -m limit --limit 3/min -j log":                      nothing,
			"-A FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; -A FORWARD -j NFQUEUE": nothing,
		} {
			script := program + " " + strings.ReplaceAll(rules, "; ", "; "+program+" ")
			want(t, script, finding, func(found *Findings) {
				if legacy := strings.HasSuffix(program, "legacy"); legacy != (found.Unannounced != "") {
					t.Errorf("%s: got %+v", script, found)
				}
				found.Unannounced = ""
			})
		}
	}
}
