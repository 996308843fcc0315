// Package catalog lists the backends by the name that Backend.Type gives them.
package catalog

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"twill/backend"
	"twill/backend/alloc"
	"twill/backend/bgp"
	"twill/backend/extension"
	"twill/backend/gre"
	"twill/backend/hostgw"
	"twill/backend/ipip"
	"twill/backend/ipsec"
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
	"ipsec":     ipsec.New,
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

// Encrypts reports whether a type of backend does.
func Encrypts(name string) bool { return name == "wireguard" || name == "ipsec" }

// Options returns base, a Backend object or nil, with a format's settings. It
// reports false for a type that cannot run on those alone.
func Options(format backend.Format, base json.RawMessage) (json.RawMessage, bool) {
	options := map[string]json.RawMessage{}
	_ = json.Unmarshal(base, &options) // Nil has no keys.
	set := func(key, value string) {
		maps.DeleteFunc(options, func(other string, _ json.RawMessage) bool { return strings.EqualFold(other, key) })
		options[key] = json.RawMessage(value)
	}
	if format.VNI != 0 {
		set("VNI", strconv.Itoa(format.VNI))
	}
	if format.Port != 0 {
		set("Port", strconv.Itoa(format.Port))
	}
	if format.DirectRouting {
		set("DirectRouting", "true")
	}
	if mode, _ := json.Marshal(format.Mode); format.Mode != "" {
		set("Mode", string(mode))
	}
	text, err := json.Marshal(options)
	return text, err == nil && format.Type != "bgp" && format.Type != "extension"
}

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
