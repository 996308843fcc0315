package ipsec

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"twill/internal/instance"
)

// charonPaths are where the distributions put it.
var charonPaths = []string{"charon", "/usr/lib/ipsec/charon", "/usr/lib/strongswan/charon", "/usr/libexec/strongswan/charon", "/usr/libexec/ipsec/charon"}

// pidFile is compiled into charon, which won't start while it names a process.
const pidFile = "/var/run/charon.pid"

// charonConfig replaces the host's strongswan.conf. It holds no secret.
//
// No IKE SA is reused, because the peer's charon may have restarted since.
// Without a routing table charon adds no routing rule, which would outlast it, and
// it leaves the sysctl xfrm_acq_expires at the kernel's default. It repeats a
// request every 8 s at most, so that a port that opens is soon found.
const charonConfig = `charon {
	load = random nonce kdf openssl! kernel-netlink! socket-default! vici!
	threads = 8
	install_routes = no
	reuse_ikesa = no
	routing_table = 0
	retransmit_timeout = 1
	retransmit_limit = 8
	retransmit_tries = 20
	ikesa_table_size = 256
	filelog {
		stderr {
			default = 1
			enc = 0
			net = 0
			ike_name = yes
		}
	}
	plugins {
		vici {
			socket = "unix://%s"
		}
		kernel-netlink {
			roam_events = no
			xfrm_acq_expires = 30
		}
	}
}
`

// failureSigns mark the lines of charon's log that say why a peer has no SA.
var failureSigns = []string{"AUTHENTICATION_FAILED", "MAC mismatched", "no acceptable proposal", "unable to install", "giving up"}

func configPath() string { return filepath.Join(instance.RunDir(), "strongswan.conf") }
func socketPath() string { return filepath.Join(instance.RunDir(), "charon.vici") }

func findCharon() (string, error) {
	for _, path := range charonPaths {
		if found, err := exec.LookPath(path); err == nil {
			return found, nil
		}
	}
	return "", errors.New("the ipsec backend needs strongSwan's charon, and there is none; use the image whose tag ends in -ipsec, or on a host install strongSwan")
}

// checkPorts finds another IKE daemon. charon would share the ports with it, and take its packets.
func checkPorts() error {
	for _, port := range []int{ikePort, natTraversalPort} {
		conn, err := net.ListenUDP("udp", &net.UDPAddr{Port: port})
		switch {
		case errors.Is(err, unix.EADDRINUSE):
			return fmt.Errorf("UDP port %d is in use; stop the node's other IKE daemon, such as Flannel's or the service strongswan", port)
		case errors.Is(err, unix.EACCES):
			return fmt.Errorf("cannot listen on UDP port %d; give the agent the capability NET_BIND_SERVICE", port)
		case err != nil:
			return err
		}
		_ = conn.Close()
	}
	return nil
}

// runCharon returns when charon has ended, and says why.
//
// It is always killed. Asked to stop, it would delete the SAs here and on every
// peer; this way they carry traffic until the next charon has made new ones.
func runCharon(ctx context.Context, program string, log *slog.Logger) error {
	if err := os.WriteFile(configPath(), fmt.Appendf(nil, charonConfig, socketPath()), 0o600); err != nil {
		return err
	}
	// The ports are free, so the file is stale. In the image it is a link to /dev/null.
	_ = os.Remove(pidFile)

	cmd := exec.CommandContext(ctx, program)
	cmd.Env = append(os.Environ(), "STRONGSWAN_CONF="+configPath())
	// Its own process group keeps a terminal's signals from it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL, Setpgid: true}
	output, err := cmd.StderrPipe()
	if err != nil {
		return err
	}
	// Pdeathsig follows the thread, not the process.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("starting %s: %w", program, err)
	}
	var last []string
	for lines := bufio.NewScanner(output); lines.Scan(); {
		line, level := lines.Text(), slog.LevelDebug
		if slices.ContainsFunc(failureSigns, func(sign string) bool { return strings.Contains(line, sign) }) {
			level = slog.LevelWarn
		}
		log.Log(ctx, level, "charon", "said", line)
		last = append(last[max(0, len(last)-2):], line)
	}
	_ = cmd.Wait() // ProcessState has the outcome.
	_ = os.Remove(pidFile)
	return fmt.Errorf("%s ended with %s, after: %s", program, cmd.ProcessState, strings.Join(last, "; "))
}
