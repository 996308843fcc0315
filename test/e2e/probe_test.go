//go:build e2e

package e2e

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// As in testdata/probes.yaml.
const (
	probeNamespace = "twill-e2e"
	podPort        = 8080
	echoPort       = 9000
	hostPort       = 18080
	servicePort    = 80
	nodePort       = 30880
)

// A probe is a pod that both asks and answers.
type probe struct {
	cluster        *cluster
	name, node     string
	addr, nodeAddr netip.Addr
}

// An answer says which node's probe was reached, and from what address.
type answer struct {
	node   string
	client netip.Addr
}

// imageName returns the name that the manifest gives twill's image.
func imageName(t *testing.T) string {
	t.Helper()
	manifest, err := os.ReadFile(filepath.Join(*dist, "kube-flannel.yml"))
	if err != nil {
		t.Fatalf("%v; run the suite with `make e2e`", err)
	}
	return string(regexp.MustCompile(`image: "(.+)"`).FindSubmatch(manifest)[1])
}

// startProbes puts a probe on every node until the test ends.
func (c *cluster) startProbes(t *testing.T) {
	t.Helper()
	manifest, err := os.ReadFile("testdata/probes.yaml")
	must(t, err)
	apply := c.command(t.Context(), "apply", "--filename=-")
	apply.Stdin = bytes.NewReader(bytes.ReplaceAll(manifest, []byte("IMAGE"), []byte(imageName(t))))
	if out, err := apply.CombinedOutput(); err != nil {
		t.Fatalf("apply the probes: %v\n%s", err, out)
	}
	t.Cleanup(func() {
		if !t.Failed() { // They are evidence.
			c.kubectl(t, "delete", "namespace", probeNamespace, "--wait=false")
		}
	})
	c.kubectl(t, "rollout", "status", "--namespace", probeNamespace, "daemonset/probe")
}

// probes returns the probes that are ready now.
func (c *cluster) probes(t *testing.T) []probe {
	t.Helper()
	var probes []probe
	for _, pod := range list[corev1.Pod](t, c, "pods", "--namespace", probeNamespace) {
		if isReady(pod) && pod.Status.PodIP != "" {
			probes = append(probes, probe{c, pod.Name, pod.Spec.NodeName, netip.MustParseAddr(pod.Status.PodIP), netip.MustParseAddr(pod.Status.HostIP)})
		}
	}
	return probes
}

// pair returns two probes, which are on different nodes.
func (c *cluster) pair(t *testing.T) (probe, probe) {
	t.Helper()
	probes := c.probes(t)
	if len(probes) < 2 {
		t.Fatalf("%d probes are ready; the suite needs two nodes that run pods", len(probes))
	}
	return probes[0], probes[1]
}

func (p probe) exec(command ...string) []string {
	return append([]string{"exec", "--namespace", probeNamespace, p.name, "--"}, command...)
}

// An asker sends a request to a probe, from a pod or from outside the cluster.
type asker func(to netip.Addr, port uint16) (answer, error)

func (p probe) ask(to netip.Addr, port uint16) (answer, error) {
	body, err := p.cluster.try(p.exec("wget", "-q", "-T5", "-O-", whoURL(to, port))...)
	if err != nil {
		return answer{}, err
	}
	return parseAnswer(body)
}

func askFromOutside(to netip.Addr, port uint16) (answer, error) {
	// A transport of its own takes no proxy from the environment.
	client := http.Client{Timeout: 10 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get(whoURL(to, port))
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return answer{}, err
	}
	return parseAnswer(string(body))
}

func whoURL(addr netip.Addr, port uint16) string {
	return "http://" + netip.AddrPortFrom(addr, port).String() + "/cgi-bin/who"
}

func parseAnswer(body string) (answer, error) {
	node, client, _ := strings.Cut(strings.TrimSpace(body), " ")
	addr, err := netip.ParseAddr(strings.Trim(client, "[]"))
	if err != nil {
		return answer{}, fmt.Errorf("a probe answered %q", body)
	}
	return answer{node, addr.Unmap()}, nil
}

// expect fails unless the probe on want.node answers, and sees want.client if
// that is set.
func (ask asker) expect(to netip.Addr, port uint16, want answer) error {
	got, err := ask(to, port)
	if err == nil && (got.node != want.node || want.client.IsValid() && got.client != want.client) {
		err = fmt.Errorf("%s: node %s saw %s, want node %s to see %s", whoURL(to, port), got.node, got.client, want.node, want.client)
	}
	return err
}

// reach fails unless to answers on its own address, and sees p's.
func (p probe) reach(to probe) error {
	return asker(p.ask).expect(to.addr, podPort, answer{to.node, p.addr})
}

// chatter keeps a connection to the other probe busy until the test ends.
func (p probe) chatter(t *testing.T, to probe) {
	t.Helper()
	nc := p.cluster.command(t.Context(), "exec", "--stdin", "--namespace", probeNamespace, p.name, "--", "nc", to.addr.String(), fmt.Sprint(echoPort))
	stdin, err := nc.StdinPipe()
	must(t, err)
	must(t, nc.Start())
	t.Cleanup(func() { _ = nc.Wait() }) // It ends only by being killed.
	go func() {
		for range time.Tick(30 * time.Millisecond) {
			if _, err := fmt.Fprintln(stdin, "hello"); err != nil {
				return
			}
		}
	}()
}

// pingThrough fails the test if a ping to the other probe is lost while change runs.
// The ping is detached, so it outlives a restart of the kubelet.
func (p probe) pingThrough(t *testing.T, to probe, change func()) {
	t.Helper()
	pid := p.cluster.kubectl(t, p.exec("sh", "-c", `ping -i0.2 "$0" >/tmp/ping 2>&1 </dev/null & echo $!`, to.addr.String())...)
	sequence := regexp.MustCompile(`seq=(\d+) `)
	await := func(count int) (replies [][]string) {
		eventually(t, func() error {
			out, err := p.cluster.try(p.exec("cat", "/tmp/ping")...)
			if replies = sequence.FindAllStringSubmatch(out, -1); err == nil && len(replies) < count {
				err = fmt.Errorf("ping from %s has had only %d replies", p.node, len(replies))
			}
			return err
		})
		return replies
	}
	await(1)
	change()
	replies := await(len(await(1)) + 10)
	p.cluster.kubectl(t, p.exec("sh", "-c", "kill "+pid)...)
	for next, reply := range replies {
		if reply[1] != strconv.Itoa(next) {
			t.Fatalf("ping from %s to %s lost the packets from %d until %s", p.node, to.node, next, reply[1])
		}
	}
	t.Logf("%d pings, none lost", len(replies))
}
