package bridge

import (
	"cmp"
	"fmt"
	"net"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/cni"
	"twill/internal/cni/ipam"
	"twill/internal/linux/kernel"
)

const minMTU = 68

// Config is the bridge plugin's configuration.
type Config struct {
	Bridge           string `json:"bridge"`
	IsGateway        bool   `json:"isGateway"`
	IsDefaultGateway bool   `json:"isDefaultGateway"`
	ForceAddress     bool   `json:"forceAddress"`
	IPMasq           bool   `json:"ipMasq"`
	IPMasqBackend    string `json:"ipMasqBackend"`
	MTU              int    `json:"mtu"`
	HairpinMode      bool   `json:"hairpinMode"`
	PromiscMode      bool   `json:"promiscMode"`
	EnableDAD        bool   `json:"enabledad"`
	MACSpoofCheck    bool   `json:"macspoofchk"`
	PortIsolation    bool   `json:"portIsolation"`
	// DisableInterface leaves the pod's end down.
	DisableInterface bool `json:"disableContainerInterface"`
	vlanConfig

	DNS           types.DNS  `json:"dns"`
	IPAM          types.IPAM `json:"ipam"`
	RuntimeConfig macRequest `json:"runtimeConfig"`
	Args          struct {
		CNI macRequest `json:"cni"`
	} `json:"args"`

	// mac is the MAC asked for, or nil.
	mac net.HardwareAddr
}

type macRequest struct {
	MAC string `json:"mac"`
}

func readConfig(call *cni.Call) (*Config, error) {
	c, err := cni.Decode[Config](call)
	if err != nil {
		return nil, err
	}
	c.Bridge = cmp.Or(c.Bridge, kernel.PodBridge)
	c.IsGateway = c.IsGateway || c.IsDefaultGateway
	if c.mac, err = cni.ParseMAC(call.Args["MAC"], c.Args.CNI.MAC, c.RuntimeConfig.MAC); err != nil {
		return nil, err
	}
	return &c, c.validate()
}

func (c *Config) validate() error {
	if !cni.IsInterfaceName(c.Bridge) {
		return cni.Invalid("bridge", "%q: %s", c.Bridge, cni.InterfaceNameRule)
	}
	switch {
	case c.MTU != 0 && (c.MTU < minMTU || c.MTU > kernel.MaxVethMTU):
		return cni.Invalid("mtu", "%d is out of range; use %d to %d", c.MTU, minMTU, kernel.MaxVethMTU)
	case c.HairpinMode && c.PromiscMode:
		return cni.Invalid("promiscMode", "cannot be set together with hairpinMode; keep one")
	case c.DisableInterface && c.IPAM.Type != "":
		return cni.Invalid("disableContainerInterface", "an interface that is down cannot take addresses; remove this key or ipam")
	}
	return cmp.Or(cni.RequireFirewall("ipMasqBackend", c.IPMasqBackend), c.validateVLANs())
}

// Validate implements cni.Validator.
func (Plugin) Validate(call *cni.Call) error {
	_, err := readConfig(call)
	return cmp.Or(err, ipam.Validate(call))
}

// gatewayName names the link that holds the gateway's addresses.
func (c *Config) gatewayName() string {
	if c.VLAN != 0 {
		return fmt.Sprintf("%s.%d", c.Bridge, c.VLAN)
	}
	return c.Bridge
}
