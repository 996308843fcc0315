// Package kubeapi is a light client for the Kubernetes API. It follows a kind
// with one list and one watch, and hands each object over undecoded, so that
// callers pay only for the fields that they read. Credentials, TLS and
// connection health checks are client-go's.
package kubeapi

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/connrotation"
)

const (
	protobufType = "application/vnd.kubernetes.protobuf"
	// maxObjectSize is far above the 1.5 MiB that etcd stores by default.
	maxObjectSize  = 16 << 20
	dialTimeout    = 5 * time.Second
	requestTimeout = 15 * time.Second
)

// keepAlive has the kernel notice, at no cost to the agent, a server that went
// without closing the connection. HTTP/2's own check takes 45 s.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 2 * time.Second, Interval: time.Second, Count: 6}

// A Client talks to one API server. It is safe for concurrent use.
type Client struct {
	http   *http.Client
	server *url.URL
}

// LoadConfig describes the server that apiURL or a kubeconfig file names. With
// neither, it is the server of the cluster that this pod runs in.
func LoadConfig(apiURL, kubeconfig string) (*rest.Config, error) {
	if apiURL == "" && kubeconfig == "" {
		config, err := rest.InClusterConfig()
		if err != nil {
			return nil, fmt.Errorf("%w; outside a pod, set --kubeconfig-file", err)
		}
		return config, nil
	}
	config, err := clientcmd.BuildConfigFromFlags(apiURL, kubeconfig)
	if err != nil {
		return nil, fmt.Errorf("%w; check --kubeconfig-file and --kube-api-url", err)
	}
	return config, nil
}

// Share returns a config whose clients all use one connection, and a function
// that closes it, so that their next requests open a new one.
func Share(config *rest.Config) (shared *rest.Config, disconnect func(), err error) {
	config = rest.CopyConfig(config)
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: dialTimeout, KeepAliveConfig: keepAlive}).DialContext
	}
	dialer := connrotation.NewDialer(config.Dial)
	config.Dial = dialer.DialContext
	// Compressing a list costs the server more than encoding it.
	config.DisableCompression = true
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, nil, fmt.Errorf("the API server's address: %w", err)
	}
	transport, err := rest.TransportFor(config)
	if err != nil {
		return nil, nil, fmt.Errorf("the credentials for %s: %w", server.Redacted(), err)
	}
	return &rest.Config{Host: server.String(), Transport: transport}, dialer.CloseAll, nil
}

// New returns a client for the server that config describes. Nothing is sent
// until the first request.
func New(config *rest.Config) (*Client, error) {
	config = rest.CopyConfig(config)
	config.UserAgent = "twill"
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, fmt.Errorf("the API server's address: %w", err)
	}
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("the credentials for %s: %w", server.Redacted(), err)
	}
	return &Client{http: client, server: server}, nil
}

// Get reads the object at a path such as /api/v1/nodes/a.
func (c *Client) Get(ctx context.Context, path string) (Object, error) {
	return c.exchange(ctx, request{method: http.MethodGet, path: path})
}

// Patch applies a strategic merge patch, in JSON, to the object at path.
func (c *Client) Patch(ctx context.Context, path string, patch []byte) error {
	_, err := c.exchange(ctx, request{method: http.MethodPatch, path: path, bodyType: "application/strategic-merge-patch+json", body: patch})
	return err
}

// Create adds an object, in JSON, to the collection at path.
func (c *Client) Create(ctx context.Context, path string, object []byte) error {
	_, err := c.exchange(ctx, request{method: http.MethodPost, path: path, bodyType: "application/json", body: object})
	return err
}

// Delete removes the object at path.
func (c *Client) Delete(ctx context.Context, path string) error {
	_, err := c.exchange(ctx, request{method: http.MethodDelete, path: path})
	return err
}

type request struct {
	method, path string
	query        url.Values
	// accept is the answer's media type, if that is not protobuf.
	accept   string
	bodyType string
	body     []byte
}

func (c *Client) exchange(ctx context.Context, r request) (Object, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	var object Object
	err := c.stream(ctx, r, func(body io.Reader) error {
		envelope, err := io.ReadAll(io.LimitReader(body, maxObjectSize))
		if err == nil {
			object, err = unwrap(envelope)
		}
		return err
	})
	return object, err
}

// stream sends a request, and has read take the body of a good answer.
func (c *Client) stream(ctx context.Context, r request, read func(io.Reader) error) error {
	err := c.send(ctx, r, read)
	if err == nil {
		return nil
	}
	hint := ""
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err, hint = failure.Err, "; check that the API server is up, and that this node can reach it"
	}
	if errors.Is(err, context.DeadlineExceeded) {
		hint = "; check that this node can reach the API server, and that the server can reach etcd"
	}
	// The query and the local port differ with each attempt, and would make
	// one outage look like many.
	if failure, ok := errors.AsType[*net.OpError](err); ok {
		err = failure.Err
	}
	return fmt.Errorf("%s %s: %w%s", r.method, c.server.JoinPath(r.path).Redacted(), err, hint)
}

func (c *Client) send(ctx context.Context, r request, read func(io.Reader) error) error {
	target := c.server.JoinPath(r.path)
	target.RawQuery = r.query.Encode()
	req, err := http.NewRequestWithContext(ctx, r.method, target.String(), bytes.NewReader(r.body))
	if err != nil {
		return err
	}
	req.Header.Set("Accept", cmp.Or(r.accept, protobufType))
	if r.bodyType != "" {
		req.Header.Set("Content-Type", r.bodyType)
	}
	response, err := c.http.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode >= http.StatusMultipleChoices {
		return statusErrorOf(response)
	}
	return read(response.Body)
}

// A statusError is the server's answer to a request that it did not carry out.
type statusError struct {
	code       int
	message    string
	retryAfter time.Duration
}

func statusErrorOf(response *http.Response) *statusError {
	r := &statusError{code: response.StatusCode, message: http.StatusText(response.StatusCode)}
	// A body that is cut short, or a proxy's, only leaves the message generic.
	body, _ := io.ReadAll(io.LimitReader(response.Body, 1<<16))
	if status, err := unwrap(body); err == nil {
		r.message = readStatus(status).message
	} else {
		r.message = cmp.Or(readJSONStatus(body).message, r.message)
	}
	if seconds, err := strconv.Atoi(response.Header.Get("Retry-After")); err == nil {
		r.retryAfter = time.Duration(seconds) * time.Second
	}
	return r
}

func readStatus(status Object) *statusError {
	const message, code = 3, 6
	return &statusError{code: int(status.Int(code)), message: status.Text(message)}
}

func (r *statusError) Error() string {
	switch {
	case r.code == http.StatusUnauthorized:
		return r.message + "; the server does not accept the token or certificate, so check the ServiceAccount or the kubeconfig"
	case r.code == http.StatusForbidden && strings.Contains(r.message, " cannot "):
		return r.message + "; apply the RBAC rules of twill's manifest"
	}
	return r.message
}

// StatusCode returns the HTTP status with which the server refused a request,
// or zero for any other error.
func StatusCode(err error) int {
	if r, ok := errors.AsType[*statusError](err); ok {
		return r.code
	}
	return 0
}
