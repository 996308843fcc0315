package portmap

import (
	"cmp"
	"encoding/json"
	"math"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"twill/internal/cni"
	"twill/internal/podrules"
)

// Config is the portmap plugin's configuration.
type Config struct {
	SNAT    *bool `json:"snat"`
	MasqAll bool  `json:"masqAll"`

	// These are accepted only with values that mean what twill does anyway.
	Backend              string   `json:"backend"`
	MarkMasqBit          *int     `json:"markMasqBit"`
	ExternalSetMarkChain string   `json:"externalSetMarkChain"`
	ConditionsV4         []string `json:"conditionsV4"`
	ConditionsV6         []string `json:"conditionsV6"`
}

func (c Config) validate() error {
	switch {
	case c.MarkMasqBit != nil && *c.MarkMasqBit != podrules.MasqueradeBit:
		return cni.Unsupported("markMasqBit", "remove the key to use bit 13")
	case c.ExternalSetMarkChain != "":
		return cni.Unsupported("externalSetMarkChain", "remove the key to have twill masquerade by itself")
	case len(c.ConditionsV4) > 0:
		return cni.Unsupported("conditionsV4", "remove the key and give each mapping a hostIP")
	case len(c.ConditionsV6) > 0:
		return cni.Unsupported("conditionsV6", "remove the key and give each mapping a hostIP")
	}
	return cni.RequireNFTables("backend", c.Backend)
}

// CheckConfig returns the error that ADD would give for a conflist's entry.
func CheckConfig(text []byte) error {
	var c Config
	if err := json.Unmarshal(text, &c); err != nil {
		return err
	}
	return c.validate()
}

// A Request is the host ports that a runtime asks for.
type Request struct {
	Mappings []Mapping
	// noSNAT and masqAll are false unless a Config says otherwise.
	noSNAT, masqAll bool
}

// A Mapping is one item of the portMappings capability.
type Mapping struct {
	HostPort      int    `json:"hostPort"`
	ContainerPort int    `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP"`

	protocol uint8
	hostIP   netip.Addr
}

var protocols = map[string]uint8{"tcp": unix.IPPROTO_TCP, "udp": unix.IPPROTO_UDP, "sctp": unix.IPPROTO_SCTP}

// Requested reads the portMappings capability of any plugin's call.
func Requested(call *cni.Call) (Request, error) {
	config, err := cni.DecodeSome[struct {
		RuntimeConfig struct {
			Mappings []Mapping `json:"portMappings"`
		} `json:"runtimeConfig"`
	}](call)
	r := Request{Mappings: config.RuntimeConfig.Mappings}
	for i := range r.Mappings {
		err = cmp.Or(err, r.Mappings[i].parse())
	}
	return r, err
}

func (m *Mapping) parse() error {
	for key, port := range map[string]int{"hostPort": m.HostPort, "containerPort": m.ContainerPort} {
		if port < 1 || port > math.MaxUint16 {
			return cni.Invalid("portMappings."+key, "%d is out of range; use 1 to 65535", port)
		}
	}
	if m.protocol = protocols[strings.ToLower(cmp.Or(m.Protocol, "tcp"))]; m.protocol == 0 {
		return cni.Invalid("portMappings.protocol", "%q is not tcp, udp or sctp", m.Protocol)
	}
	if m.HostIP == "" {
		return nil
	}
	addr, err := netip.ParseAddr(m.HostIP)
	if err != nil || addr.Zone() != "" {
		return cni.Invalid("portMappings.hostIP", "%q is not an IP address", m.HostIP)
	}
	m.hostIP = addr.Unmap()
	return nil
}

// readRequest reads a call of the portmap plugin itself.
func readRequest(call *cni.Call) (Request, error) {
	c, err := cni.Decode[Config](call)
	if err := cmp.Or(err, c.validate(), call.RequirePrevious()); err != nil {
		return Request{}, err
	}
	r, err := Requested(call)
	r.noSNAT, r.masqAll = c.SNAT != nil && !*c.SNAT, c.MasqAll
	return r, err
}
