// Package control is the socket through which twill's commands ask the running
// agent. Only root can open it. A question and its answer are JSON.
package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"twill/internal/instance"
)

// Dir holds the socket of a host's first agent, and the folders of any others.
const Dir = instance.SharedRunDir

// SocketPath returns the socket. The mode of its folder is what keeps other users out.
func SocketPath() string { return filepath.Join(instance.RunDir(), "agent.sock") }

const (
	maxRequestSize = 1 << 20
	patience       = 15 * time.Second
)

// ErrNoAgent says that no agent is running on this node.
var ErrNoAgent = errors.New("no twill agent is running on this node")

// ErrStuck says that an agent is running, but doesn't answer.
var ErrStuck = errors.New("the twill agent on this node does not answer; restart it")

// Listen takes the agent's lock, and opens the socket.
func Listen(ctx context.Context) (net.Listener, error) {
	if err := instance.Lock(ctx); err != nil {
		return nil, err
	}
	if err := os.Remove(SocketPath()); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	return new(net.ListenConfig).Listen(ctx, "unix", SocketPath())
}

// An Endpoint is one question that the agent answers, such as "/status". The
// agent and the command share its declaration, and so its types.
type Endpoint[Request, Response any] string

// Handle has the agent answer the question. Answer runs on a goroutine of its own.
func (e Endpoint[Request, Response]) Handle(mux *http.ServeMux, answer func(context.Context, Request) (Response, error)) {
	mux.HandleFunc("POST "+string(e), func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxRequestSize)).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		response, err := answer(r.Context(), request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusUnprocessableEntity)
			return
		}
		_ = json.NewEncoder(w).Encode(response) // It fails only if the asker left.
	})
}

// Call asks the running agent.
func (e Endpoint[Request, Response]) Call(ctx context.Context, request Request) (response Response, err error) {
	body, err := post(ctx, string(e), request, patience)
	if err != nil {
		return response, err
	}
	defer body.Close()
	err = json.NewDecoder(body).Decode(&response)
	return response, err
}

// post returns the body of the agent's answer. A timeout of zero is none.
func post[Request any](ctx context.Context, path string, request Request, timeout time.Duration) (io.ReadCloser, error) {
	body, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	question, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://agent"+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	client := http.Client{Timeout: timeout, Transport: &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", SocketPath())
	}}}
	answer, err := client.Do(question)
	switch {
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, unix.ECONNREFUSED):
		return nil, ErrNoAgent
	case errors.Is(err, context.DeadlineExceeded):
		return nil, ErrStuck
	case errors.Is(err, fs.ErrPermission):
		return nil, errors.New("only root may ask the agent; use sudo")
	case err != nil:
		return nil, fmt.Errorf("asking the agent at %s: %w", SocketPath(), err)
	}
	if answer.StatusCode != http.StatusOK {
		defer answer.Body.Close()
		message, _ := io.ReadAll(answer.Body)
		return nil, errors.New(strings.TrimSpace(string(message)))
	}
	return answer.Body, nil
}
