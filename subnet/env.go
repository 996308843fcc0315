package subnet

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// DefaultEnvPath is where Flannel's users expect subnet.env.
const DefaultEnvPath = "/run/flannel/subnet.env"

var envKeys = [2]struct{ network, subnet string }{
	IPv4: {"FLANNEL_NETWORK", "FLANNEL_SUBNET"},
	IPv6: {"FLANNEL_IPV6_NETWORK", "FLANNEL_IPV6_SUBNET"},
}

const (
	envMTU        = "FLANNEL_MTU"
	envMasquerade = "FLANNEL_IPMASQ"
)

// Env is the content of subnet.env: all that a plugin needs to attach a pod.
type Env struct {
	Networks Networks
	// Gateways holds, by Family, the node's subnet written with its gateway's
	// address, such as 10.244.1.1/24.
	Gateways [2]netip.Prefix
	MTU      int
	// Masquerade says that the agent sees to masquerading, so the plugin must not.
	Masquerade bool
}

// Marshal returns the file's content.
func (e Env) Marshal() []byte {
	var text []byte
	for _, family := range Families {
		if keys := envKeys[family]; e.Gateways[family].IsValid() {
			text = fmt.Appendf(text, "%s=%s\n%s=%s\n", keys.network, e.Networks.Of(family), keys.subnet, e.Gateways[family])
		}
	}
	return fmt.Appendf(text, "%s=%d\n%s=%t\n", envMTU, e.MTU, envMasquerade, e.Masquerade)
}

// parseVariables reads lines of KEY=value, as a shell would where no value holds a space.
// Every pod's start pays for this, and for the set-up of any library that did it.
func parseVariables(text string) map[string]string {
	values := map[string]string{}
	for line := range strings.Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		key, value, _ := strings.Cut(line, "=")
		if words := strings.Fields(key); len(words) > 0 {
			values[words[len(words)-1]] = strings.Trim(value, " \t\r\n\"'") // The key may follow "export".
		}
	}
	return values
}

// ParseEnv reads the content of a subnet.env.
func ParseEnv(text []byte) (Env, error) {
	values := parseVariables(string(TrimByteOrderMark(text)))
	var env Env
	for _, family := range Families {
		keys := envKeys[family]
		if values[keys.subnet] == "" {
			continue
		}
		gateway, err := netip.ParsePrefix(values[keys.subnet])
		if err != nil || FamilyOf(gateway.Addr()) != family {
			return Env{}, fmt.Errorf("%s: %q is not an %s address with a prefix length", keys.subnet, values[keys.subnet], family)
		}
		networks, err := ParseNetworks(values[keys.network])
		if err != nil {
			return Env{}, fmt.Errorf("%s: %w", keys.network, err)
		}
		if !networks.Has(family) {
			return Env{}, fmt.Errorf("%s is set, but %s holds no %s range", keys.subnet, keys.network, family)
		}
		env.Gateways[family] = gateway
		env.Networks = append(env.Networks, networks.Of(family)...)
	}
	if len(env.Networks) == 0 {
		return Env{}, fmt.Errorf("neither %s nor %s is set", envKeys[IPv4].subnet, envKeys[IPv6].subnet)
	}
	var err error
	if env.MTU, err = strconv.Atoi(values[envMTU]); err != nil || env.MTU <= 0 {
		return Env{}, fmt.Errorf("%s: %q is not a size in bytes", envMTU, values[envMTU])
	}
	if env.Masquerade, err = strconv.ParseBool(values[envMasquerade]); err != nil {
		return Env{}, fmt.Errorf("%s: %q is neither true nor false", envMasquerade, values[envMasquerade])
	}
	return env, nil
}
