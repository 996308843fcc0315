package subnet

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/netip"
	"os"
	"strings"
)

// maxConfigSize is far above real use: it is all that a ConfigMap holds.
const maxConfigSize = 1 << 20

// Config is the cluster-wide configuration: net-conf.json, or the same JSON in etcd.
// Once a store has handed it out, it never changes.
type Config struct {
	// Source names the file or key that the configuration came from.
	Source string
	// Text is the configuration as it was read. It may hold secrets.
	Text string
	// Networks holds the pod networks of the families in use. It is empty
	// until Complete, where the configuration leaves them to the cluster.
	Networks Networks
	// Allocation says, by Family, how the etcd store allocates subnets.
	Allocation [2]Allocation
	// Masquerade says, by Family, whether --ip-masq applies to it.
	Masquerade [2]bool
	// NoMasquerade lists destinations that see pods' own addresses.
	NoMasquerade Networks
	// NFTablesOnly is EnableNFTables: no rule in iptables exempts traffic from masquerading.
	NFTablesOnly bool
	// TunnelSources lists who may send into the tunnel, besides the peers.
	TunnelSources Networks
	// BackendType is in lower case. BackendOptions is the whole Backend object.
	BackendType    string
	BackendOptions json.RawMessage
	// Warnings names the unknown keys.
	Warnings []string

	// enabled holds EnableIPv4 and EnableIPv6, where they were given.
	enabled [2]*bool
}

// Following returns the configuration for a network whose nodes hold these leases.
// With no Backend key Flannel runs udp and twill vxlan, so a network that runs udp keeps it.
func (c *Config) Following(leases iter.Seq[*Lease]) *Config {
	if c.BackendOptions != nil {
		return c
	}
	running := map[string]bool{}
	for lease := range leases {
		running[lease.Runs(c.BackendType)] = true
	}
	if !running["udp"] || running[c.BackendType] {
		return c
	}
	following := *c
	following.BackendType = "udp"
	return &following
}

// Allocation bounds the subnets of one family. A zero field was not given.
type Allocation struct {
	Len      int
	Min, Max netip.Addr
	// Err says what is wrong with them. It matters only where they are used.
	Err error
}

// Key returns the configuration's name for a key in this family: Network for
// IPv4, IPv6Network for IPv6.
func (f Family) Key(key string) string { return [...]string{"", "IPv6"}[f] + key }

// LoadConfig reads a configuration file.
func LoadConfig(path string) (*Config, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("%w; point --net-config-path at net-conf.json", err)
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxConfigSize+1))
	if err != nil {
		return nil, fmt.Errorf("%w; point --net-config-path at net-conf.json", err)
	}
	return ParseConfig(path, text)
}

// ParseConfig reads a configuration. Errors start with source.
func ParseConfig(source string, text []byte) (*Config, error) {
	if len(text) > maxConfigSize {
		return nil, fmt.Errorf("%s: larger than %d bytes, so it cannot be a network configuration", source, maxConfigSize)
	}
	text = TrimByteOrderMark(text)
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, fmt.Errorf("%s: it is empty; write {} to take every default", source)
	}
	config := &Config{Source: source, Text: string(text), BackendType: "vxlan"}
	keys := ReadKeys("", text)
	config.readNetworks(keys)
	for _, family := range Families {
		config.Allocation[family] = readAllocation(keys, family)
		config.Masquerade[family] = true
		Get(keys, "Masquerade"+family.String(), &config.Masquerade[family])
	}
	config.NoMasquerade = readRanges(keys, "NoMasquerade")
	config.TunnelSources = readRanges(keys, "TunnelSources")
	Get(keys, "EnableNFTables", &config.NFTablesOnly)

	// The backend reads, and warns about, the rest of its object.
	Get(keys, "Backend", &config.BackendOptions)
	backend := ReadKeys("Backend", config.BackendOptions)
	Get(backend, "Type", &config.BackendType)
	config.BackendType = strings.ToLower(strings.TrimSpace(config.BackendType))

	for _, err := range []error{keys.Err(), backend.Err()} {
		if err != nil {
			return nil, fmt.Errorf("%s: %w", source, err)
		}
	}
	config.Warnings = append(config.Warnings, keys.Warnings()...)
	return config, nil
}

func readRanges(keys *Keys, key string) Networks {
	var ranges Networks
	Get(keys, key, &ranges)
	return ranges
}

func (c *Config) readNetworks(keys *Keys) {
	var given [2]bool
	for _, family := range Families {
		var enabled bool
		if Get(keys, "Enable"+family.String(), &enabled) {
			c.enabled[family] = &enabled
		}
		// As in Flannel, IPv4 is on unless turned off, and IPv6 off unless turned
		// on. The networks of a family that is off may be anything: k3s writes ::/0.
		names, reader := []string{family.Key("Network"), family.Key("Networks")}, keys
		if !c.on(family) {
			reader = keys.apart(names...)
		}
		for _, key := range names {
			for _, network := range readRanges(reader, key) {
				if given[family] = !c.disabled(family); c.on(family) && checkNetwork(keys, key, family, network, c.Networks) {
					c.Networks = append(c.Networks, network)
				}
			}
		}
	}
	if c.disabled(IPv4) && (c.disabled(IPv6) || given[IPv6] && !c.on(IPv6)) {
		keys.Fail("EnableIPv4", "both families are off; turn one on")
	}
	for _, family := range Families {
		switch {
		case c.on(family) && !given[family] && given != [2]bool{}:
			keys.Fail(family.Key("Network"), "missing; set it, or set Enable%s to false", family)
		case !c.on(family) && given[family]:
			c.Warnings = append(c.Warnings, fmt.Sprintf("%s is ignored until Enable%s is true", family.Key("Network"), family))
		}
	}
}

// checkNetwork reports whether network is valid and adds something to earlier.
func checkNetwork(keys *Keys, key string, family Family, network netip.Prefix, earlier Networks) bool {
	if actual := FamilyOf(network.Addr()); actual != family {
		keys.Fail(key, "%s is an %s range; put it in %s", network, actual, actual.Key("Network"))
	}
	if network.Bits() == 0 || network.Bits() > network.Addr().BitLen()-2 {
		keys.Fail(key, "%s cannot be a pod network; give the cluster's range with its prefix length, such as 10.244.0.0/16", network)
	}
	for _, other := range earlier {
		if other == network {
			return false
		}
		if other.Overlaps(network) {
			keys.Fail(key, "%s overlaps %s; keep the wider one", network, other)
		}
	}
	return true
}

func readAllocation(keys *Keys, family Family) Allocation {
	keys = keys.apart(family.Key("SubnetLen"), family.Key("SubnetMin"), family.Key("SubnetMax"))
	allocation := Allocation{Len: keys.Int(family.Key("SubnetLen"), 0, 1, [...]int{30, 126}[family])}
	readBound := func(key string) netip.Addr {
		var text string
		if Get(keys, key, &text); text == "" {
			return netip.Addr{}
		}
		addr, err := netip.ParseAddr(strings.TrimSpace(text))
		if err != nil || FamilyOf(addr) != family {
			keys.Fail(key, "%q is not an %s address; give a subnet's first address, with no prefix length", text, family)
		}
		return addr
	}
	allocation.Min, allocation.Max = readBound(family.Key("SubnetMin")), readBound(family.Key("SubnetMax"))
	allocation.Err = keys.Err()
	return allocation
}

func (c *Config) on(family Family) bool {
	return c.required(family) || family == IPv4 && !c.disabled(IPv4)
}
func (c *Config) required(family Family) bool { return c.enabled[family] != nil && *c.enabled[family] }
func (c *Config) disabled(family Family) bool { return c.enabled[family] != nil && !*c.enabled[family] }

// Complete returns a copy of a configuration that gave no networks, with the
// cluster's. EnableIPv4 and EnableIPv6, where given, choose among them.
func (c *Config) Complete(cluster Networks) (*Config, error) {
	complete := *c
	complete.Networks = nil
	for _, family := range Families {
		if c.required(family) && !cluster.Has(family) {
			return nil, fmt.Errorf("%s: Enable%s is true, but the cluster's pod networks are %s; set Network and IPv6Network", c.Source, family, cluster)
		}
		if !c.disabled(family) {
			complete.Networks = append(complete.Networks, cluster.Of(family)...)
		}
	}
	if len(complete.Networks) == 0 {
		return nil, errors.New(c.Source + ": the cluster has no pod network in a family that is enabled; set Network")
	}
	return &complete, nil
}

// Only returns a copy of a configuration with the networks of one family.
func (c *Config) Only(family Family) *Config {
	only := *c
	only.Networks = c.Networks.Of(family)
	return &only
}
