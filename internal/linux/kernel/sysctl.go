package kernel

import (
	"errors"
	"fmt"
	"strings"
)

// The switches that pods depend on, by family, as paths under /proc/sys.
var (
	// Forwarding lets the node route for its pods.
	Forwarding = [2]string{"net/ipv4/ip_forward", "net/ipv6/conf/all/forwarding"}
	// BridgeFiltering lets Services and policy see traffic between pods on one bridge.
	BridgeFiltering = [2]string{"net/bridge/bridge-nf-call-iptables", "net/bridge/bridge-nf-call-ip6tables"}
)

// ErrNoBridgeFiltering is what it means when the BridgeFiltering switches are missing.
var ErrNoBridgeFiltering = errors.New("the br_netfilter module is not loaded, so Services and policies fail between pods on one node; " +
	"run `modprobe br_netfilter` on the node, and list it in /etc/modules-load.d")

// SwitchedOff returns the error for a switch that is off.
func SwitchedOff(path string) error {
	return fmt.Errorf("%s is off; run `sysctl -w %[1]s=1` on the node, and keep it in /etc/sysctl.d", strings.ReplaceAll(path, "/", "."))
}
