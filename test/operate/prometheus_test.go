package operate_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestEveryAlertWaitsAndThenFires(t *testing.T) {
	t.Parallel()
	const cases = "testdata/alerts.yml"
	if output, err := exec.Command(sandbox.Tool(t, "promtool"), "test", "rules", cases).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, output)
	}
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readFile(t, "../../deploy/alerts.yml"), -1) {
		if !strings.Contains(readFile(t, cases), `alertname="`+alert[1]+`"`) {
			t.Errorf("%s has no case for %s", cases, alert[1])
		}
	}
}

// prometheus is a real one, with twill's rules, which here don't wait.
type prometheus struct {
	t       *testing.T
	host    *lab.Host
	targets string
}

const prometheusURL = "http://127.0.0.1:9090"

func startPrometheus(t *testing.T, c *lab.Cluster, nodes ...*lab.Node) prometheus {
	dir := t.TempDir()
	p := prometheus{t, c.Outside, filepath.Join(dir, "targets.json")}
	p.scrape(nodes...)
	p.host.WriteFile(dir+"/alerts.yml", regexp.MustCompile(`for: \w+`).ReplaceAllString(readFile(t, "../../deploy/alerts.yml"), "for: 0s"))
	p.host.WriteFile(dir+"/config.yml", `
global: {scrape_interval: 2s, scrape_timeout: 2s, evaluation_interval: 1s}
rule_files: [alerts.yml]
scrape_configs: [{job_name: agents, file_sd_configs: [{files: [targets.json], refresh_interval: 1s}]}]`)
	server := p.host.Process(sandbox.Tool(t, "prometheus"), "--config.file="+dir+"/config.yml", "--storage.tsdb.path="+dir+"/data", "--web.listen-address=127.0.0.1:9090")
	server.Ready = func() error {
		_, err := p.host.Get(prometheusURL + "/-/ready")
		return err
	}
	server.Start()
	t.Cleanup(server.Kill) // Before its folder goes.
	return p
}

func (p prometheus) scrape(nodes ...*lab.Node) {
	var groups []string
	for _, n := range nodes {
		groups = append(groups, fmt.Sprintf(`{"targets": ["%s:8081"], "labels": {"instance": %q}}`, n.IP(lab.IPv4), n.Name))
	}
	p.host.WriteFile(p.targets, "["+strings.Join(groups, ",")+"]")
}

// query returns the labels of each series.
func (p prometheus) query(expression string) (series []map[string]string, err error) {
	time.Sleep(100 * time.Millisecond) // Its callers poll.
	body, err := p.host.Get(prometheusURL + "/api/v1/query?query=" + url.QueryEscape(expression))
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", expression, err, body)
	}
	var answer struct {
		Data struct {
			Result []struct{ Metric map[string]string }
		}
	}
	err = json.Unmarshal([]byte(body), &answer)
	for _, result := range answer.Data.Result {
		series = append(series, result.Metric)
	}
	return series, err
}

// fires waits until exactly these alerts do, each with its instance or reason.
func (p prometheus) fires(want ...string) {
	p.t.Helper()
	lab.Eventually(p.t, func() error {
		alerts, err := p.query(`ALERTS{alertstate="firing"}`)
		var got []string
		for _, labels := range alerts {
			got = append(got, strings.TrimSpace(labels["alertname"]+" "+labels["instance"]+labels["reason"]))
		}
		if slices.Sort(got); err == nil && !slices.Equal(got, want) {
			return fmt.Errorf("%q fire, want %q", got, want)
		}
		return err
	})
}

func TestARealPrometheusFillsTheDashboardAndAlertsOnRealFaults(t *testing.T) {
	p := newPair(t)
	lift := dropOnSwitch(p.Cluster, "udp dport 8472") // The probes take a while to be sure.
	server := startPrometheus(t, p.Cluster, p.a, p.b)

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(readFile(t, "../../deploy/chart/files/dashboard.json")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("no panels: %v", err)
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			lab.Eventually(t, func() error {
				series, err := server.query(strings.NewReplacer("$instance", "node2", "$__rate_interval", "1m").Replace(target.Expr))
				if err == nil && len(series) == 0 {
					return fmt.Errorf("%s finds nothing", target.Expr)
				}
				return err
			})
		}
	}

	p.b.Agent.Signal(unix.SIGSTOP)
	server.fires("TwillAgentDown node2", "TwillPeersUnreachable blocked")
	lift()

	p.b.Agent.Kill()
	server.scrape(p.a)
	p.API.Cut()
	server.fires("TwillAgentMissing", "TwillLastingProblem node1")

	p.a.Agent.Kill()
	server.fires("TwillAgentDown node1", "TwillNoAgents")
}
