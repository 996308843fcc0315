package main

import (
	"errors"

	"github.com/spf13/pflag"

	"twill/internal/agent"
	"twill/subnet"
)

// storeFlags chooses and configures the store.
type storeFlags struct{}

func (f *storeFlags) bind(*pflag.FlagSet) {}

// open sets options.Store and options.Kubernetes, and contacts no server. A
// configuration that comes from a file must pass check.
func (f *storeFlags) open(*agent.Options, func(*subnet.Config) error) error {
	return errors.New("no store is built in")
}
