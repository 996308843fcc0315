package lab

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"twill/internal/lab/sandbox"
)

const (
	apiPort       = 6443
	apiLoopback   = "127.0.0.1:6443"
	serviceRanges = "10.96.0.0/16,fd00:96::/112"
)

// A controlPlane is etcd and kube-apiserver on a namespace's loopback device.
type controlPlane struct {
	ns     *sandbox.Namespace
	dial   dialFunc // reaches its loopback addresses
	etcd   *Etcd
	server *Process
	admin  *rest.Config
	kube   *kubernetes.Clientset

	// One certificate serves TLS, is its own authority, and signs tokens.
	certFile, keyFile string
}

func startControlPlane(t T, ns *sandbox.Namespace, flags []string) *controlPlane {
	t.Helper()
	dir := tempDir(t)
	p := &controlPlane{ns: ns, dial: dialerIn(ns), certFile: filepath.Join(dir, "tls.crt"), keyFile: filepath.Join(dir, "tls.key")}
	p.writeCertificate(t)
	token, tokenFile := rand.Text(), filepath.Join(dir, "tokens.csv")
	must(t, os.WriteFile(tokenFile, []byte(token+",admin,admin,system:masters\n"), 0o600))
	p.connect(t, token)

	p.etcd = startEtcd(t, ns)
	p.server = newProcess(t, ns, "kube-apiserver")
	p.server.Path = sandbox.Tool(t, "kube-apiserver")
	p.server.Env = []string{"GOGC=400"} // Memory is cheaper here than CPU.
	p.server.Args = append([]string{
		"--etcd-servers=" + etcdURL,
		"--bind-address=127.0.0.1", "--advertise-address=192.168.50.1",
		"--tls-cert-file=" + p.certFile, "--tls-private-key-file=" + p.keyFile,
		"--token-auth-file=" + tokenFile, "--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + p.keyFile, "--service-account-signing-key-file=" + p.keyFile,
		"--service-cluster-ip-range=" + serviceRanges,
		"--allow-privileged", "--enable-priority-and-fairness=false", "--profiling=false",
	}, flags...)
	p.server.Ready = func() error {
		ctx, cancel := context.WithTimeout(context.Background(), attempt())
		defer cancel()
		if err := p.kube.RESTClient().Get().AbsPath("/readyz").Do(ctx).Error(); err != nil {
			return err
		}
		// The last of what it makes for itself.
		_, err := p.kube.CoreV1().Services("default").Get(ctx, "kubernetes", metav1.GetOptions{})
		return err
	}
	p.server.Start()
	return p
}

func (p *controlPlane) connect(t T, token string) {
	t.Helper()
	p.admin = &rest.Config{
		Host: "https://" + apiLoopback, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAFile: p.certFile},
		Dial: p.dial, QPS: -1, WarningHandler: rest.NoWarnings{},
	}
	var err error
	p.kube, err = kubernetes.NewForConfig(p.admin)
	must(t, err)
}

func (p *controlPlane) writeCertificate(t T) {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: "lab"},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().AddDate(1, 0, 0),
		IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	for _, ip := range []string{"127.0.0.1", "192.168.50.1", "fd00:50::1", "10.96.0.1"} {
		template.IPAddresses = append(template.IPAddresses, net.ParseIP(ip))
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	must(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	must(t, err)
	must(t, os.WriteFile(p.certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	must(t, os.WriteFile(p.keyFile, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), 0o600))
}
