// Package static is the static plugin: it gives a pod the addresses that the
// configuration or the runtime names, and keeps no record of them.
package static

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/cni"
	"twill/internal/linux/kernel"
)

// Plugin is the static plugin.
type Plugin struct{ cni.Stateless }

// Config is the "ipam" object.
type Config struct {
	Addresses []address      `json:"addresses"`
	Routes    []*types.Route `json:"routes"`
	DNS       types.DNS      `json:"dns"`
}

type address struct {
	Address string     `json:"address"`
	Gateway netip.Addr `json:"gateway"`
}

// surroundings is what static reads of the main plugin's configuration.
type surroundings struct {
	IPAM          json.RawMessage `json:"ipam"`
	RuntimeConfig request         `json:"runtimeConfig"`
	Args          struct {
		CNI request `json:"cni"`
	} `json:"args"`
}

type request struct {
	IPs []string `json:"ips"`
}

func list(text string) []string {
	return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ' ' })
}

func withoutGateways(texts []string) (addresses []address) {
	for _, text := range texts {
		addresses = append(addresses, address{Address: text})
	}
	return addresses
}

// addresses returns the runtime's if it names any, then those of args, and last the
// configuration's together with those of CNI_ARGS.
func (s surroundings) addresses(call *cni.Call, c Config) ([]address, error) {
	for _, texts := range [][]string{s.RuntimeConfig.IPs, s.Args.CNI.IPs} {
		if len(texts) > 0 {
			return withoutGateways(texts), nil
		}
	}
	given := withoutGateways(list(call.Args["IP"]))
	for _, text := range list(call.Args["GATEWAY"]) {
		gateway, err := netip.ParseAddr(text)
		if err != nil {
			return nil, cni.Invalid("GATEWAY in CNI_ARGS", "%q is not an IP address", text)
		}
		for i := range given {
			if prefix, _ := netip.ParsePrefix(given[i].Address); prefix.Contains(gateway) { // Add judges the address.
				given[i].Gateway = gateway
			}
		}
	}
	return append(c.Addresses, given...), nil
}

// Add implements cni.Plugin.
func (Plugin) Add(call *cni.Call) (*current.Result, error) {
	outer, err := cni.DecodeSome[surroundings](call)
	if err != nil {
		return nil, err
	}
	if len(outer.IPAM) == 0 {
		return nil, cni.Invalid("ipam", `missing; static needs at least {"type": "static"}`)
	}
	c, err := cni.DecodeAt[Config](call, "ipam", outer.IPAM)
	if err != nil {
		return nil, err
	}
	if slices.Contains(c.Routes, nil) {
		return nil, cni.Invalid("ipam.routes", "holds a null")
	}
	addresses, err := outer.addresses(call, c)
	if err != nil {
		return nil, err
	}
	result := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: c.Routes, DNS: c.DNS}
	var all []netip.Addr
	for _, a := range addresses {
		prefix, err := netip.ParsePrefix(a.Address)
		if err != nil {
			return nil, cni.Invalid("address", "%q is not an address with a prefix length, such as 192.0.2.7/24", a.Address)
		}
		all = append(all, prefix.Addr())
		result.IPs = append(result.IPs, &current.IPConfig{Address: *kernel.IPNet(prefix), Gateway: a.Gateway.AsSlice()})
	}
	return result, call.RequireRoomFor(all)
}

// Validate implements cni.Validator.
func (p Plugin) Validate(call *cni.Call) error {
	_, err := p.Add(call)
	return err
}

// Del implements cni.Plugin.
func (Plugin) Del(*cni.Call) error { return nil }

// Check implements cni.Plugin. The main plugin looks at the interface.
func (p Plugin) Check(call *cni.Call) error {
	wanted, err := p.Add(call)
	if err != nil {
		return err
	}
	for _, want := range wanted.IPs {
		for _, got := range call.Previous.IPs {
			if got.Address.IP.Equal(want.Address.IP) && want.Gateway != nil && !got.Gateway.Equal(want.Gateway) {
				return fmt.Errorf("%s has the gateway %s, not %s", got.Address.IP, got.Gateway, want.Gateway)
			}
		}
	}
	return nil
}
