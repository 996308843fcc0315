package cni

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// Errorf returns an error with one of the specification's codes.
func Errorf(code uint, format string, args ...any) error {
	return types.NewError(code, fmt.Sprintf(format, args...), "")
}

// Invalid says what is wrong with a key's value.
func Invalid(key, format string, args ...any) error {
	return Errorf(types.ErrInvalidNetworkConfig, "%s: %s", key, fmt.Sprintf(format, args...))
}

// Unsupported refuses a setting of the reference plugins that twill lacks.
func Unsupported(key, remedy string) error {
	return Errorf(types.ErrUnsupportedField, "%s: twill does not implement this setting; %s, or install the reference plugin", key, remedy)
}

// RequireFirewall refuses a key that names no firewall. The plugin writes nftables
// under either name, which works beside both kinds of iptables.
func RequireFirewall(key, backend string) error {
	if backend != "" && backend != "nftables" && backend != "iptables" {
		return Invalid(key, "%q is not iptables or nftables", backend)
	}
	return nil
}

// IsConfigError reports whether the fault is in the configuration, so that trying again cannot help.
func IsConfigError(err error) bool {
	coded, ok := errors.AsType[*types.Error](err)
	return ok && (coded.Code == types.ErrInvalidNetworkConfig || coded.Code == types.ErrDecodingFailure)
}

func decodingError(path string, err error) error {
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		path = strings.Trim(path+"."+mismatch.Field, ".")
		err = fmt.Errorf("want %s, not a JSON %s", mismatch.Type, mismatch.Value)
	}
	if path == "" {
		path = "configuration"
	}
	return Errorf(types.ErrDecodingFailure, "%s: %v", path, err)
}

// withCode gives an error its code, and keeps all of its text.
func withCode(err error) *types.Error {
	code := types.ErrInternal
	if coded, ok := errors.AsType[*types.Error](err); ok {
		code = coded.Code
	} else if _, ok := errors.AsType[*fs.PathError](err); ok {
		code = types.ErrIOFailure
	}
	return types.NewError(code, err.Error(), "")
}

// Warn writes to the runtime's log. DEL does not repeat what ADD said.
func (c *Call) Warn(format string, args ...any) {
	if c.Command == Add || c.Command == Check {
		fmt.Fprintf(os.Stderr, "twill-cni: warning: network %s: %s\n", c.Network, fmt.Sprintf(format, args...))
	}
}
