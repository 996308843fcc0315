package bench

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

const (
	figureRate = "requests"
	figureTail = "99th percentile"
)

// A program is a real server and the load generator that people measure it with.
type program struct {
	name string
	// server returns the command that serves on trafficPort, with its files in a folder.
	server func(b *testing.B, dir string) []string
	// protocol is the one in which the server listens.
	protocol string
	// load runs for about a second.
	load func(b *testing.B, dir string, from *lab.Host, to netip.AddrPort) Sample
}

func writeFile(b *testing.B, dir, name, text string) string {
	path := filepath.Join(dir, name)
	stopOn(b, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// find returns what the first group of a pattern matches in a program's output.
func find(b *testing.B, output, pattern string) string {
	match := regexp.MustCompile(pattern).FindStringSubmatch(output)
	if match == nil {
		b.Fatalf("no %q in:\n%.2000s", pattern, output)
	}
	return match[1]
}

func number(b *testing.B, text string) float64 {
	value, err := strconv.ParseFloat(text, 64)
	stopOn(b, err)
	return value
}

func nginx(name string, flags ...string) program {
	return program{
		name: name, protocol: "tcp",
		server: func(b *testing.B, dir string) []string {
			return []string{sandbox.Tool(b, "nginx"), "-e", "stderr", "-c", writeFile(b, dir, "nginx.conf", fmt.Sprintf(`
				daemon off; master_process off; pid %[1]s/pid; events {}
				http {
					access_log off; keepalive_requests 1000000;
					client_body_temp_path %[1]s; proxy_temp_path %[1]s; fastcgi_temp_path %[1]s; uwsgi_temp_path %[1]s; scgi_temp_path %[1]s;
					server { listen %[2]d; return 200 "%0600[3]d"; }
				}`, dir, trafficPort, 0))}
		},
		load: func(b *testing.B, _ string, from *lab.Host, to netip.AddrPort) Sample {
			output := from.Run(sandbox.Tool(b, "wrk"), append(flags, "-t1", "-c32", "-d1s", "--latency", fmt.Sprintf("http://%s/", to))...)
			tail, err := time.ParseDuration(find(b, output, `\n +99% +(\S+)`))
			stopOn(b, err)
			return Sample{figureRate: number(b, find(b, output, `Requests/sec: +(\S+)`)), figureTail: tail.Seconds() * 1000}
		},
	}
}

var redis = program{
	name: "Redis GET", protocol: "tcp",
	server: func(b *testing.B, dir string) []string {
		return []string{sandbox.Tool(b, "redis-server"), "--port", fmt.Sprint(trafficPort), "--protected-mode", "no", "--save", "", "--dir", dir}
	},
	load: func(b *testing.B, _ string, from *lab.Host, to netip.AddrPort) Sample {
		output := from.Run(sandbox.Tool(b, "redis-benchmark"), "-h", to.Addr().String(), "-p", fmt.Sprint(to.Port()), "-t", "get", "-n", "50000", "--csv")
		// The columns are the rate, and the mean, least, median, 95th and 99th percentile of latency.
		return Sample{figureRate: number(b, find(b, output, `"GET","([\d.]+)"`)), figureTail: number(b, find(b, output, `"GET"(?:,"[\d.]+"){5},"([\d.]+)"`))}
	},
}

var dnsmasq = program{
	name: "DNS", protocol: "udp",
	server: func(b *testing.B, _ string) []string {
		return []string{
			sandbox.Tool(b, "dnsmasq"), "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts",
			fmt.Sprint("--port=", trafficPort), "--address=/cluster.local/10.96.0.1",
		}
	},
	load: func(b *testing.B, dir string, from *lab.Host, to netip.AddrPort) Sample {
		output := from.Run(sandbox.Tool(b, "dnsperf"), "-s", to.Addr().String(), "-p", fmt.Sprint(to.Port()), "-l", "1", "-c", "32", "-q", "32", "-v",
			"-d", writeFile(b, dir, "queries", "web.shop.svc.cluster.local A\n"))
		var latencies []float64
		for _, answer := range regexp.MustCompile(`(?m)^> NOERROR .* ([\d.]+)$`).FindAllStringSubmatch(output, -1) {
			latencies = append(latencies, number(b, answer[1])*1000)
		}
		if slices.Sort(latencies); len(latencies) == 0 {
			b.Fatalf("no query was answered:\n%.2000s", output)
		}
		return Sample{figureRate: number(b, find(b, output, `Queries per second: +(\S+)`)), figureTail: latencies[len(latencies)*99/100]}
	},
}

func (p program) subject(b *testing.B, name string, r route, before func()) Subject {
	dir := b.TempDir()
	command := p.server(b, dir)
	server := r.server.Process(command[0], command[1:]...)
	server.Ready = func() error {
		if r.server.Sh("ss -Hln --%s sport = %d", p.protocol, trafficPort) == "" {
			return fmt.Errorf("%s is not listening", command[0])
		}
		return nil
	}
	server.Start()
	b.Cleanup(server.Kill)
	return Subject{name, func() Sample { before(); return p.load(b, dir, r.client, r.to) }}
}

// BenchmarkPrograms measures real programs through a ClusterIP, on all cores and by
// the clock. So it includes the agents' work, and needs a quiet machine.
func BenchmarkPrograms(b *testing.B) {
	beds, rounds := newTestbeds(b), 5
	if testing.Short() {
		rounds = 3
	}
	way := clusterIP(lab.IPv4)
	for _, p := range []program{nginx("nginx"), nginx("nginx without keep-alive", "-H", "Connection: close"), redis, dnsmasq} {
		b.Run(p.name, func(b *testing.B) {
			var subjects []Subject
			for _, bed := range beds {
				if bed.name != slowPath || len(beds) == 2 {
					subjects = append(subjects, p.subject(b, bed.name, way.pods(bed), testbeds{bed}.flushConntrack))
				}
			}
			hosts := beds[len(beds)-1:]
			results := Compare(b, rounds, append(subjects, p.subject(b, Host, way.host(hosts[0]), hosts.flushConntrack))...)
			results.Report(figureRate, "a second", AtLeast(1, Flannel))
			results.Report(figureTail, "ms", AtMost(1, Flannel))
		})
	}
}
