// Package ipam calls the address plugin that a main plugin's configuration
// names: host-local and static in this process, any other from CNI_PATH.
package ipam

import (
	"errors"
	"fmt"

	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/cni"
	"twill/internal/cni/hostlocal"
	"twill/internal/cni/static"
	"twill/internal/cnistate"
)

// Of returns a call's address plugin. Local is what host-local means. With no
// address plugin configured, it returns one that gives no address.
func Of(call *cni.Call, local hostlocal.Plugin) (cni.Plugin, error) {
	config, err := cni.DecodeSome[struct {
		IPAM struct {
			Type string `json:"type"`
		} `json:"ipam"`
	}](call)
	switch config.IPAM.Type {
	case "":
		return None{}, err
	case cnistate.PluginHostLocal:
		return local, err
	case cnistate.PluginStatic:
		return someAddress{static.Plugin{}, config.IPAM.Type}, err
	default:
		return someAddress{cni.External(config.IPAM.Type), config.IPAM.Type}, err
	}
}

// Do runs one command, such as cni.Plugin.Del, of a call's address plugin.
func Do(command func(cni.Plugin, *cni.Call) error, call *cni.Call) error {
	plugin, err := Of(call, hostlocal.Plugin{})
	if err != nil {
		return err
	}
	return command(plugin, call)
}

// Validate judges the keys of a call's address plugin, if that is one of twill's.
func Validate(call *cni.Call) error {
	plugin, err := Of(call, hostlocal.Plugin{})
	if wrapped, ok := plugin.(someAddress); ok {
		plugin = wrapped.Plugin
	}
	if validator, ours := plugin.(cni.Validator); ours && err == nil {
		return validator.Validate(call)
	}
	return err
}

// someAddress is a plugin whose ADD fails unless it gives an address.
type someAddress struct {
	cni.Plugin
	name string
}

func (e someAddress) Add(call *cni.Call) (*current.Result, error) {
	result, err := e.Plugin.Add(call)
	if err == nil && len(result.IPs) == 0 {
		return nil, errors.Join(fmt.Errorf("the address plugin %s gave no address", e.name), e.Del(call))
	}
	return result, err
}

// None leaves the pod's interface at layer 2.
type None struct{ cni.Stateless }

// Add implements cni.Plugin.
func (None) Add(*cni.Call) (*current.Result, error) {
	return &current.Result{CNIVersion: current.ImplementedSpecVersion}, nil
}

// Del implements cni.Plugin.
func (None) Del(*cni.Call) error { return nil }

// Check implements cni.Plugin.
func (None) Check(*cni.Call) error { return nil }
