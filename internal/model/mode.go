package model

import "errors"

// Mode says how a filter treats what it would drop. It is a command-line flag.
type Mode string

// The modes.
const (
	Enforce Mode = "enforce"
	Audit   Mode = "audit"
	Off     Mode = "off"
)

// Set reads the flag's value.
func (m *Mode) Set(text string) error {
	if mode := Mode(text); mode == Enforce || mode == Audit || mode == Off {
		*m = mode
		return nil
	}
	return errors.New("use enforce, audit or off")
}

func (m *Mode) String() string { return string(*m) }

// Type names the flag's value in help.
func (m *Mode) Type() string { return "mode" }
