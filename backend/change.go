package backend

import (
	"fmt"

	"twill/internal/model"
	"twill/subnet"
)

// A Format holds the settings on which two nodes must agree. Its JSON is
// published during a change of backend, so it holds no secret.
type Format struct {
	Type          string
	VNI           int    `json:",omitempty"`
	Port          int    `json:",omitempty"`
	DirectRouting bool   `json:",omitempty"`
	Mode          string `json:",omitempty"`
	// PSKHash tells preshared keys apart.
	PSKHash string `json:",omitempty"`
	// Interim marks the form that Replacer describes.
	Interim bool `json:",omitempty"`
}

func (f Format) String() string {
	text := f.Type
	if f.Port != 0 {
		text += fmt.Sprintf(" VNI %d port %d", f.VNI, f.Port)
	}
	if f.DirectRouting {
		text += " with DirectRouting"
	}
	if f.Mode != "" {
		text += " mode " + f.Mode
	}
	if f.PSKHash != "" {
		text += " PSK #" + f.PSKHash
	}
	if f.Interim {
		text += " (interim)"
	}
	return text
}

// A Formatter is a backend with options on which two nodes must agree. A change
// to one of them runs the old backend beside the new. Any other option changes in place.
type Formatter interface {
	// Format may leave out Type and Interim.
	Format() Format
}

// A Replacer is a backend that may need the very device of the one that it
// replaces. The change then takes two steps, by way of an interim backend.
type Replacer interface {
	// Conflicts reports whether it needs a running backend's device, and cannot take
	// it over without loss.
	Conflicts(running Backend) bool
	// Interim returns a backend with the same options, and devices of its own.
	Interim() Backend
}

// A Verifier is a Stateful backend that can tell whether it reaches a peer. A peer
// moves to it only once it does.
type Verifier interface {
	// Verify is called on each pass until it returns true, and must not block.
	Verify(node model.Node, peer subnet.Lease) bool
}
