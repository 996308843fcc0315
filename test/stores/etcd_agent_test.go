package stores

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/internal/lab"
	"twill/internal/lab/sandbox"
)

func TestEtcdHostsKeepTheirSubnets(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack})
	// Written as the manual says, for the second host and for one that never comes.
	for name, host := range map[string]int{"10.244.200.0-24&fd00:244:0:c8::-64": 12, "10.244.201.0-24&fd00:244:0:c9::-64": 77} {
		_, err := c.Etcd.Client.Put(t.Context(), lab.EtcdPrefix+"/subnets/"+name, fmt.Sprintf(`{"PublicIP": "%s"}`, c.Underlay.Addr(lab.IPv4, host)))
		must(t, err)
	}
	nodes := c.AddNodes(2)
	a, b := nodes[0], nodes[1]
	expect(t, "the reserved subnet", b.Subnet(lab.IPv4).String(), "10.244.200.0/24")
	podA, podB := a.AddPod(), b.AddPod()
	lab.Mesh(t, podA, podB)
	held := fmt.Sprint(a.SubnetEnv())

	stream := podA.Stream(podB.Echo(lab.IPv4))
	a.Agent.Restart()
	c.Etcd.Kill()
	a.Agent.WaitLog("check --etcd-endpoints")
	stream.WaitFlowing()
	expect(t, "packets lost to a restart and an outage", stream.Stop().Lost, 0)

	// A reboot during the outage, so long that the lease expires.
	a.Agent.Kill()
	a.Sh("rm -r /run/flannel; ip link del flannel.1; ip link del flannel-v6.1")
	a.Agent.Launch()
	lab.Eventually(t, func() error { _, err := a.ReadFile(lab.SubnetEnvPath); return err })
	expect(t, "subnet.env from disk", fmt.Sprint(a.SubnetEnv()), held)
	a.Agent.Kill()
	c.Etcd.Start()
	_, err := c.Etcd.Client.Delete(t.Context(), lab.EtcdPrefix+"/subnets/"+a.Subnet(lab.IPv4).Addr().String()+"-", clientv3.WithPrefix())
	must(t, err)
	a.Agent.Start()
	a.Agent.WaitLog("took the same subnet again")
	expect(t, "subnet.env after expiry", fmt.Sprint(a.SubnetEnv()), held)
	lab.Mesh(t, podA, podB)

	a.Agent.Stop()
	a.Sh("ip addr del %s/24 dev eth0; ip addr add %s/24 dev eth0", a.IP(lab.IPv4), c.Underlay.Addr(lab.IPv4, 99))
	a.Agent.Start()
	expect(t, "subnet.env at a new address", fmt.Sprint(a.SubnetEnv()), held)
	lab.Mesh(t, podA, podB)

	a.Sh("ip addr del %s/24 dev eth0; ip addr add %s/24 dev eth0", c.Underlay.Addr(lab.IPv4, 99), a.IP(lab.IPv4))
	lab.Mesh(t, podA, podB)
	expect(t, "subnet.env after a move while running", fmt.Sprint(a.SubnetEnv()), held)

	options, err := a.Twill("docker-opts", "-c", "-d", "-")
	must(t, err)
	expect(t, "Docker's options", options, fmt.Sprintf("DOCKER_OPTS=\" --bip=%s --ip-masq=false --mtu=%s\"\n", a.SubnetEnv()["FLANNEL_SUBNET"], a.SubnetEnv()["FLANNEL_MTU"]))
}

func TestEtcdIsSharedWithFlannel(t *testing.T) {
	lab.NeedFlannel(t)
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true, Families: lab.DualStack})
	early, flannel, late := c.AddNode(), c.AddNode(lab.NodeOptions{Flannel: true}), c.AddNode()
	pods := []*lab.Pod{early.AddPod(), flannel.AddPod(), late.AddPod()}
	lab.Mesh(t, pods...)

	// Each takes over the other's lease.
	for node, software := range map[*lab.Node]lab.Software{flannel: lab.Twill, late: lab.Flannel} {
		held := node.SubnetEnv()["FLANNEL_SUBNET"]
		node.Agent.Stop()
		node.Sh("rm %s", lab.SubnetEnvPath)
		node.InstallAgent(software)
		node.Agent.Start()
		expect(t, "the subnet under "+string(software), node.SubnetEnv()["FLANNEL_SUBNET"], held)
	}
	lab.Mesh(t, pods...)
}

func TestEtcdWithTLSAndAPassword(t *testing.T) {
	t.Parallel()
	const password, wrong = "correct-horse", "battery-staple"
	c := lab.New(t, lab.Options{Etcd: true})
	cert, key := writeCertificate(t, c.Outside.IP(lab.IPv4).AsSlice())
	c.Etcd.Args = append(c.Etcd.Args, "--listen-client-urls=http://127.0.0.1:2379,https://0.0.0.0:2443", "--bcrypt-cost=4",
		"--cert-file="+cert, "--key-file="+key, "--trusted-ca-file="+cert, "--client-cert-auth")
	c.Etcd.Restart()

	// The user gets just the rights that the manual names.
	ctx, admin := t.Context(), c.Etcd.Client
	done := func(_ any, err error) { t.Helper(); must(t, err) }
	for _, name := range []string{"root", "network"} {
		done(admin.RoleAdd(ctx, name))
		done(admin.UserAdd(ctx, name, password))
		done(admin.UserGrantRole(ctx, name, name))
	}
	done(admin.Put(ctx, "/other/config", netConf))
	done(admin.RoleGrantPermission(ctx, "network", "/other/config", "", clientv3.PermissionType(clientv3.PermRead)))
	done(admin.RoleGrantPermission(ctx, "network", "/other/subnets/", clientv3.GetPrefixRangeEnd("/other/subnets/"), clientv3.PermissionType(clientv3.PermReadWrite)))
	done(admin.AuthEnable(ctx))

	secure := fmt.Sprintf("-etcd-endpoints=https://%s:2443", c.Outside.IP(lab.IPv4))
	node := c.AddNode(lab.NodeOptions{Stopped: true, Flags: []string{"-v=9", "-etcd-cafile=" + cert}})
	for _, step := range []struct{ complaint, remedy string }{
		{"traffic to etcd is not encrypted", secure + " -etcd-cafile="},
		{"unknown authority", "-etcd-cafile=" + cert},
		{"check --etcd-cafile, --etcd-certfile and --etcd-keyfile", "-etcd-certfile=" + cert + " -etcd-keyfile=" + key + " -etcd-username=network -etcd-password=" + wrong},
		{"check --etcd-username and --etcd-password", "-etcd-password=" + password},
		{"let the user read and write the keys under --etcd-prefix", "-etcd-prefix=/other/"},
	} {
		node.Agent.Launch()
		node.Agent.WaitLog(step.complaint)
		node.Agent.Kill()
		node.Agent.Args = append(node.Agent.Args, strings.Fields(step.remedy)...)
	}
	node.Agent.Start()
	expect(t, "the subnet is in the network", c.Network(lab.IPv4).Contains(node.Subnet(lab.IPv4).Addr()), true)
	if log := node.Agent.FullLog(); strings.Contains(log, password) || strings.Contains(log, wrong) {
		t.Errorf("the log holds a password:\n%s", log)
	}
}

func TestBadStoreFlagsGetOneLine(t *testing.T) {
	t.Parallel()
	node := sandbox.NewHost(t)
	node.WriteFile(lab.NetConfPath, "{}")
	const kubernetes = "--kube-subnet-mgr --kube-api-url=https://192.168.50.1:6443 "
	for args, want := range map[string]string{
		"--etcd-endpoints=,":                              "--etcd-endpoints: empty",
		"--etcd-endpoints=http://u:secret@127.0.0.1:2379": "use --etcd-username and --etcd-password",
		"--etcd-password=secret":                          "give both or neither",
		"--etcd-certfile=/run/c":                          "give both or neither",
		"--etcd-cafile=" + lab.NetConfPath:                "holds no certificate",
		"--subnet-lease-renew-margin=1440":                "use 1 to 1439 minutes",
		"--kube-subnet-mgr":                               "outside a pod, set --kubeconfig-file",
		kubernetes + "--net-config-path=/run/none":        "point --net-config-path at",
		kubernetes + "--kube-annotation-prefix=a/b/c":     "--kube-annotation-prefix",
		kubernetes: "set NODE_NAME, or POD_NAME and POD_NAMESPACE",
	} {
		output, err := node.Exec("env", append([]string{"-i", lab.Binary("twill")}, strings.Fields(args)...)...)
		if err == nil || !strings.Contains(output, want) || strings.Count(output, "\n") != 1 || strings.Contains(output, "secret") {
			t.Errorf("%s: got %q, want one line with %q", args, output, want)
		}
	}
}

// writeCertificate makes a certificate that serves etcd, its client, and as their authority.
func writeCertificate(t *testing.T, ip net.IP) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IsCA: true, BasicConstraintsValid: true, IPAddresses: []net.IP{ip}}
	template.Subject.CommonName = "etcd"
	write := func(kind string, der []byte, err error) string {
		must(t, err)
		path := filepath.Join(t.TempDir(), "pem")
		must(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	certFile = write("CERTIFICATE", der, err)
	der, err = x509.MarshalECPrivateKey(key)
	return certFile, write("EC PRIVATE KEY", der, err)
}

func TestEtcdsV2StoreIsRefusedByName(t *testing.T) {
	t.Parallel()
	c := lab.New(t, lab.Options{Etcd: true})
	_, err := c.Etcd.Client.Delete(t.Context(), lab.EtcdPrefix+"/config")
	must(t, err)
	node := c.AddNode(lab.NodeOptions{Stopped: true})
	node.Agent.Launch()
	node.Agent.WaitLog("etcd has no network configuration")
	node.Agent.Stop()

	if !strings.Contains(c.Outside.Sh("%s --help 2>&1 || true", c.Etcd.Path), "enable-v2") {
		t.Skip("etcd 3.6 and later have no v2 API")
	}
	c.Etcd.Args = append(c.Etcd.Args, "--enable-v2")
	c.Etcd.Restart()
	put, err := http.NewRequestWithContext(t.Context(), http.MethodPut, "http://127.0.0.1:2379/v2/keys"+lab.EtcdPrefix+"/config?value="+url.QueryEscape(c.NetConf()), nil)
	must(t, err)
	response, err := (&http.Transport{DialContext: c.Outside.DialContext, DisableKeepAlives: true}).RoundTrip(put)
	must(t, err)
	must(t, response.Body.Close())
	node.Agent.Launch()
	node.Agent.WaitLog("is in etcd's v2 store")

	_, err = c.Etcd.Client.Put(t.Context(), lab.EtcdPrefix+"/config", c.NetConf())
	must(t, err)
	node.Agent.WaitReady()
}
