package portmap

import "encoding/json"

// CheckConfig returns the error that ADD would give for a conflist's entry.
func CheckConfig(text []byte) error {
	var c Config
	if err := json.Unmarshal(text, &c); err != nil {
		return err
	}
	return c.validate()
}
