package portmap

import (
	"cmp"
	"math"
	"net/netip"
	"strings"

	"golang.org/x/sys/unix"

	"twill/internal/cni"
)

// Config is the portmap plugin's configuration.
type Config struct {
	SNAT    *bool `json:"snat"`
	MasqAll bool  `json:"masqAll"`

	MarkMasqBit *int `json:"markMasqBit"`

	// These two choose between ways to one result, so they change nothing.
	Backend              string `json:"backend"`
	ExternalSetMarkChain string `json:"externalSetMarkChain"`

	// These are arguments for iptables or nft, which the plugin does not run.
	ConditionsV4 []string `json:"conditionsV4"`
	ConditionsV6 []string `json:"conditionsV6"`
}

func (c Config) validate() error {
	switch {
	case c.MarkMasqBit != nil && (*c.MarkMasqBit < 0 || *c.MarkMasqBit > 31):
		return cni.Invalid("markMasqBit", "%d is out of range; use 0 to 31", *c.MarkMasqBit)
	case len(c.ConditionsV4) > 0:
		return cni.Unsupported("conditionsV4", "remove the key and give each mapping a hostIP")
	case len(c.ConditionsV6) > 0:
		return cni.Unsupported("conditionsV6", "remove the key and give each mapping a hostIP")
	}
	return cni.RequireFirewall("backend", c.Backend)
}

// Validate implements cni.Validator.
func (Plugin) Validate(call *cni.Call) error {
	_, err := readRequest(call)
	return err
}

// A Request is the host ports that a runtime asks for.
type Request struct {
	Mappings []Mapping
	// These are zero unless a Config says otherwise.
	noSNAT, masqAll bool
	mark            uint32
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
	if c.MarkMasqBit != nil {
		r.mark = 1 << *c.MarkMasqBit
	}
	return r, err
}
