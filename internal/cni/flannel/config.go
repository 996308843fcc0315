package flannel

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/cni"
	"twill/internal/cni/hostlocal"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/smallfile"
	"twill/subnet"
)

// Config is the flannel plugin's configuration.
type Config struct {
	SubnetFile    string          `json:"subnetFile"`
	DataDir       string          `json:"dataDir"`
	Delegate      cni.Object      `json:"delegate"`
	IPAM          cni.Object      `json:"ipam"`
	RuntimeConfig json.RawMessage `json:"runtimeConfig"`
	Args          json.RawMessage `json:"args"`
	DNS           json.RawMessage `json:"dns"`
	// StrictCheck has CHECK fail on any difference from ADD's result.
	StrictCheck bool `json:"strictCheck"`
}

func readConfig(call *cni.Call) (*Config, error) {
	c, err := cni.Decode[Config](call)
	c.SubnetFile, c.DataDir = cmp.Or(c.SubnetFile, subnet.DefaultEnvPath), cmp.Or(c.DataDir, cnistate.DelegateDir)
	c.Delegate, c.IPAM = c.Delegate.WithoutNulls(), c.IPAM.WithoutNulls()
	return &c, err
}

func (c *Config) validate() error {
	for _, key := range []string{"name", "ipam"} {
		if c.Delegate.Key(key) != "" {
			return cni.Invalid("delegate."+key, "the flannel plugin sets this; give it beside \"delegate\", not inside")
		}
	}
	if c.Delegate.Key("type") != "" && c.Delegate.Text("type") == "" {
		return cni.Invalid("delegate.type", "want the name of a plugin, in double quotes")
	}
	return nil
}

// Validate implements cni.Validator. Any node's subnet serves as well as the real one.
func (Plugin) Validate(call *cni.Call) error {
	c, err := readConfig(call)
	if err := cmp.Or(err, c.validate()); err != nil {
		return err
	}
	gateway := netip.MustParsePrefix("198.51.100.1/24")
	delegate, err := c.render(call, subnet.Env{Networks: subnet.Networks{gateway.Masked()}, Gateways: [2]netip.Prefix{gateway}, MTU: 1500})
	if err != nil {
		return err
	}
	plugin, inner := c.delegation(call, delegate, nil)
	if validator, ours := plugin.(cni.Validator); ours {
		if err := validator.Validate(inner); err != nil {
			return fmt.Errorf("delegate: %w", err)
		}
	}
	return nil
}

// readEnv reads subnet.env. Until the agent has written it, the error has the given code.
func (c *Config) readEnv(notYet uint) (subnet.Env, error) {
	text, err := smallfile.Read(c.SubnetFile)
	if errors.Is(err, fs.ErrNotExist) {
		return subnet.Env{}, cni.Errorf(notYet,
			"%s does not exist yet: the twill agent writes it once this node has a subnet; if this lasts, read the log of the node's kube-flannel pod", c.SubnetFile)
	} else if err != nil {
		return subnet.Env{}, err
	}
	env, err := subnet.ParseEnv(text)
	if err != nil {
		return env, cni.Errorf(notYet, "%s: %v; restart the twill agent on this node to have it written again", c.SubnetFile, err)
	}
	return env, nil
}

// baseDelegate returns the part of the delegate's configuration that does not
// depend on subnet.env, which is all that DEL needs of the usual delegates.
func (c *Config) baseDelegate(call *cni.Call) (delegate, ipam cni.Object) {
	delegate, ipam = cni.Object{}, cni.Object{}
	maps.Copy(delegate, c.Delegate)
	maps.Copy(ipam, c.IPAM)
	cni.Set(delegate, "name", call.Network)
	cni.SetDefault(delegate, "type", cnistate.PluginBridge)
	cni.SetDefault(ipam, "type", cnistate.PluginHostLocal)
	cni.Set(delegate, "ipam", ipam)
	if call.Version != "" {
		cni.Set(delegate, "cniVersion", call.Version)
	}
	if c.RuntimeConfig != nil {
		cni.Set(delegate, "runtimeConfig", c.RuntimeConfig)
	}
	for key, value := range (cni.Object{"args": c.Args, "dns": c.DNS}) {
		if value != nil {
			cni.SetDefault(delegate, key, value)
		}
	}
	return delegate, ipam
}

// render returns the delegate's whole configuration.
func (c *Config) render(call *cni.Call, env subnet.Env) (cni.Object, error) {
	delegate, ipam := c.baseDelegate(call)
	cni.SetDefault(delegate, "ipMasq", !env.Masquerade)
	cni.SetDefault(delegate, "mtu", min(env.MTU, kernel.MaxVethMTU))
	if isBridge(delegate) {
		cni.SetDefault(delegate, "isGateway", true)
	}

	var ranges []hostlocal.RangeSet
	for _, gateway := range env.Gateways {
		if gateway.IsValid() {
			ranges = append(ranges, hostlocal.RangeSet{{Subnet: gateway.Masked()}})
		}
	}
	var routes []types.Route
	if key := ipam.Key("routes"); key != "" {
		if err := json.Unmarshal(ipam[key], &routes); err != nil {
			return nil, cni.Invalid("ipam.routes", "%v", err)
		}
	}
	for _, network := range env.Networks {
		routes = append(routes, types.Route{Dst: *kernel.IPNet(network)})
	}
	cni.Set(ipam, "ranges", ranges)
	cni.Set(ipam, "routes", routes)
	cni.Set(delegate, "ipam", ipam)
	return delegate, nil
}

func isBridge(delegate cni.Object) bool { return cnistate.IsBridgePlugin(delegate.Text("type")) }
