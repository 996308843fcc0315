package etcd

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

const (
	requestTimeout = 10 * time.Second
	// A connection that is silent for this long is pinged, and dropped if no
	// answer comes in requestTimeout.
	pingInterval = 20 * time.Second
)

// A Server says how to reach etcd.
type Server struct {
	Endpoints                 []string
	CAFile, CertFile, KeyFile string
	Username, Password        string
}

func (s Server) check() error {
	switch {
	case len(s.Endpoints) == 0:
		return errors.New("--etcd-endpoints: empty; give etcd's URLs, such as https://192.0.2.10:2379")
	case slices.ContainsFunc(s.Endpoints, func(e string) bool { return strings.Contains(e, "@") }):
		// The URL stays out of the message: it holds a password.
		return errors.New("--etcd-endpoints: a URL holds a user name; use --etcd-username and --etcd-password")
	case (s.Username == "") != (s.Password == ""):
		return errors.New("--etcd-username and --etcd-password go together; give both or neither")
	case (s.CertFile == "") != (s.KeyFile == ""):
		return errors.New("--etcd-certfile and --etcd-keyfile go together; give both or neither")
	}
	_, err := s.tlsConfig()
	return err
}

func (s Server) ignoresTLSFiles() bool {
	plain := func(endpoint string) bool { return strings.HasPrefix(endpoint, "http://") }
	return s.CAFile+s.CertFile != "" && slices.ContainsFunc(s.Endpoints, plain)
}

// tlsConfig reads the files anew, so that each connection takes the latest.
func (s Server) tlsConfig() (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if s.CAFile != "" {
		pem, err := os.ReadFile(s.CAFile)
		if err != nil {
			return nil, fmt.Errorf("--etcd-cafile: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--etcd-cafile: %s holds no certificate; give etcd's CA in PEM format", s.CAFile)
		}
	}
	if s.CertFile != "" {
		pair, err := tls.LoadX509KeyPair(s.CertFile, s.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("--etcd-certfile and --etcd-keyfile: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

func (s Server) connect(ctx context.Context) (*clientv3.Client, error) {
	config := clientv3.Config{
		Context: ctx, Endpoints: s.Endpoints, Username: s.Username, Password: s.Password,
		DialKeepAliveTime: pingInterval, DialKeepAliveTimeout: requestTimeout,
		MaxUnaryRetries: 3,
		DialOptions:     []grpc.DialOption{grpc.WithChainUnaryInterceptor(failFast)},
		Logger:          zap.NewNop(),
	}
	if s.CAFile != "" || s.CertFile != "" {
		var err error
		if config.TLS, err = s.tlsConfig(); err != nil {
			return nil, err
		}
	}
	return clientv3.New(config)
}

// failFast bounds a call, and has it fail with the connection's error. etcd's
// client would wait, and then report only that its time was up.
func failFast(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return invoke(ctx, method, request, reply, conn, append(slices.Clip(options), grpc.WaitForReady(false))...)
}

// localPort differs with each attempt, and would make one outage look like many.
var localPort = regexp.MustCompile(`\S+->`)

// explain adds the server and the hint to an error of etcd's client.
func (s Server) explain(err error) error {
	cause := localPort.ReplaceAllString(status.Convert(err).Message(), "")
	hint := "check --etcd-endpoints, and that etcd is up and has a leader"
	switch {
	case errors.Is(err, rpctypes.ErrAuthFailed), errors.Is(err, rpctypes.ErrUserEmpty):
		hint = "check --etcd-username and --etcd-password"
	case errors.Is(err, rpctypes.ErrPermissionDenied):
		hint = "let the user read and write the keys under --etcd-prefix"
	case strings.Contains(cause, "tls:"):
		hint = "check --etcd-cafile, --etcd-certfile and --etcd-keyfile"
	}
	return fmt.Errorf("etcd at %s: %s; %s", strings.Join(s.Endpoints, ","), cause, hint)
}
