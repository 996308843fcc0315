package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/remotecommand"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"
)

// ServeExec answers the API server's requests to run twill in the agent's pod,
// and for that pod's log, as a kubelet would. The command runs in the node's
// own namespaces.
func (n *Node) ServeExec() {
	n.t.Helper()
	kubelet := http.NewServeMux()
	kubelet.HandleFunc("/exec/", n.exec)
	kubelet.HandleFunc("/containerLogs/", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, n.Agent.FullLog()) })
	n.ServeKubelet(kubelet)
}

// ServeKubelet makes handler what the API server reaches as the node's kubelet.
func (n *Node) ServeKubelet(handler http.Handler) {
	n.t.Helper()
	plane := n.c.API.plane
	var listener net.Listener
	plane.ns.Must(func() (err error) {
		listener, err = net.Listen("tcp", "127.0.0.1:0")
		return err
	})
	server := &http.Server{Handler: handler, ReadHeaderTimeout: Patience}
	go func() { _ = server.ServeTLS(listener, plane.certFile, plane.keyFile) }()
	n.t.Cleanup(func() { _ = server.Close() })

	// The API server has a network of its own, and tries the host name first.
	Eventually(n.t, func() error {
		object := n.Object()
		object.Status.Addresses = append(object.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeHostName, Address: "127.0.0.1"})
		object.Status.DaemonEndpoints.KubeletEndpoint.Port = int32(listener.Addr().(*net.TCPAddr).Port)
		_, err := n.c.Kube.CoreV1().Nodes().UpdateStatus(context.Background(), object, metav1.UpdateOptions{})
		return err
	})
}

func (n *Node) exec(w http.ResponseWriter, r *http.Request) {
	args := r.URL.Query()[corev1.ExecCommandParam]
	if len(args) == 0 || args[0] != "twill" {
		http.Error(w, "the lab runs only twill", http.StatusBadRequest)
		return
	}
	if _, err := httpstream.Handshake(r, w, []string{remotecommand.StreamProtocolV4Name}); err != nil {
		return
	}
	streamCount := 3 // Output, errors and the exit status.
	if r.URL.Query().Has(corev1.ExecStdinParam) {
		streamCount++
	}
	opened := make(chan httpstream.Stream, streamCount)
	conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replySent <-chan struct{}) error {
		go func() { <-replySent; opened <- stream }()
		return nil
	})
	if conn == nil {
		return
	}
	defer conn.Close()
	streams := map[string]httpstream.Stream{}
	for range streamCount {
		select {
		case stream := <-opened:
			streams[stream.Headers().Get(corev1.StreamType)] = stream
		case <-time.After(Patience):
			return
		}
	}
	// As in a container, the command outlives its caller: only its input closes.
	err := n.Do(func() error {
		command := exec.Command(Binary("twill"), args[1:]...)
		command.Stdout, command.Stderr = streams[corev1.StreamTypeStdout], streams[corev1.StreamTypeStderr]
		if input := streams[corev1.StreamTypeStdin]; input != nil {
			pipe, err := command.StdinPipe()
			if err != nil {
				return err
			}
			go func() { _, _ = io.Copy(pipe, input); _ = pipe.Close() }()
		}
		return command.Run()
	})
	_ = json.NewEncoder(streams[corev1.StreamTypeError]).Encode(exitStatus(err)) // It fails only if the caller left.
}

func exitStatus(err error) metav1.Status {
	if err == nil {
		return metav1.Status{Status: metav1.StatusSuccess}
	}
	status := metav1.Status{Status: metav1.StatusFailure, Message: err.Error()}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		status.Reason = remotecommand.NonZeroExitCodeReason
		status.Details = &metav1.StatusDetails{Causes: []metav1.StatusCause{{Type: remotecommand.ExitCodeCauseType, Message: fmt.Sprint(exit.ExitCode())}}}
	}
	return status
}
