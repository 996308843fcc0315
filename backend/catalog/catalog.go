// Package catalog lists the backends by the name that Backend.Type gives them.
package catalog

import (
	"fmt"
	"maps"
	"slices"

	"twill/backend"
	"twill/backend/vxlan"
	"twill/internal/suggest"
	"twill/subnet"
)

var constructors = map[string]backend.Constructor{
	"vxlan": vxlan.New,
}

// New makes the backend that a configuration asks for, and returns warnings
// about its unknown keys. It touches nothing.
func New(config *subnet.Config, env backend.Env) (backend.Backend, []string, error) {
	construct, known := constructors[config.BackendType]
	if !known {
		nearest := suggest.Nearest(config.BackendType, slices.Sorted(maps.Keys(constructors)))
		return nil, nil, fmt.Errorf("%s: Backend.Type: there is no backend %.40q; the nearest is %q", config.Source, config.BackendType, nearest)
	}
	options := subnet.ReadKeys("Backend", config.BackendOptions)
	options.Ignore("Type")
	made := construct(options, env)
	if err := options.Err(); err != nil {
		return nil, nil, fmt.Errorf("%s: %w", config.Source, err)
	}
	return made, options.Warnings(), nil
}
