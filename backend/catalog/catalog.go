// Package catalog lists the backends by the name that Backend.Type gives them.
package catalog

import (
	"fmt"
	"maps"
	"slices"

	"twill/backend"
	"twill/backend/alloc"
	"twill/backend/bgp"
	"twill/backend/extension"
	"twill/backend/gre"
	"twill/backend/hostgw"
	"twill/backend/ipip"
	"twill/backend/udp"
	"twill/backend/vxlan"
	"twill/backend/wireguard"
	"twill/internal/subsystem"
	"twill/internal/suggest"
	"twill/subnet"
)

var constructors = map[string]backend.Constructor{
	"alloc":     alloc.New,
	"bgp":       bgp.New,
	"extension": extension.New,
	"gre":       gre.New,
	"host-gw":   hostgw.New,
	"ipip":      ipip.New,
	"udp":       udp.New,
	"vxlan":     vxlan.New,
	"wireguard": wireguard.New,
}

const (
	cloudAdvice   = `the nearest is "alloc", with the cloud's controller manager writing the routes; "vxlan" needs no routes`
	windowsAdvice = "twill runs only on Linux; the nearest is %q, with Flannel on the Windows nodes"
)

// absent holds advice for names that Flannel's users know, and twill lacks.
var absent = map[string]string{
	"ipsec":       `the nearest is "wireguard", which also encrypts`,
	"tencent-vpc": cloudAdvice,
	"ali-vpc":     cloudAdvice,
	"aws-vpc":     cloudAdvice,
	"gce":         cloudAdvice,
	"overlay":     fmt.Sprintf(windowsAdvice, "vxlan"),
	"win-overlay": fmt.Sprintf(windowsAdvice, "vxlan"),
	"l2bridge":    fmt.Sprintf(windowsAdvice, "host-gw"),
	"win-bridge":  fmt.Sprintf(windowsAdvice, "host-gw"),
}

// Names returns the backends' names, sorted.
func Names() []string { return slices.Sorted(maps.Keys(constructors)) }

// Subsystems returns each backend that has state of its own, with its default
// options, for doctor and uninstall.
func Subsystems() (all []subsystem.Subsystem) {
	for _, name := range Names() {
		if stateful, ok := constructors[name](subnet.ReadKeys("Backend", nil)).(backend.Stateful); ok {
			all = append(all, stateful)
		}
	}
	return all
}

// New makes the backend that a configuration asks for, and returns warnings
// about its unknown keys. It touches nothing.
func New(config *subnet.Config) (backend.Backend, []string, error) {
	construct, known := constructors[config.BackendType]
	if !known {
		advice, familiar := absent[config.BackendType]
		if !familiar {
			advice = fmt.Sprintf("the nearest is %q", suggest.Nearest(config.BackendType, Names()))
		}
		return nil, nil, fmt.Errorf("%s: Backend.Type: twill has no backend %.40q; %s", config.Source, config.BackendType, advice)
	}
	options := subnet.ReadKeys("Backend", config.BackendOptions)
	options.Ignore("Type")
	made := construct(options)
	if err := options.Err(); err != nil {
		return nil, nil, fmt.Errorf("%s: %w", config.Source, err)
	}
	return made, options.Warnings(), nil
}
