package cli

import (
	"encoding/json"
	"errors"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/pflag"
)

// BindJSON adds --json, and kubectl's way to say it, -o json.
func BindJSON(flags *pflag.FlagSet, asJSON *bool) {
	flags.BoolVar(asJSON, "json", false, "print JSON")
	flags.FuncP("output", "o", "the `format`: json, which is the same as --json", func(format string) error {
		if *asJSON = strings.EqualFold(format, "json"); !*asJSON {
			return errors.New("use json, or leave it out")
		}
		return nil
	})
}

// Print writes an answer as JSON, or else has asText write it in tab-separated columns.
func Print[T any](w io.Writer, answer T, asJSON bool, asText func(io.Writer, T)) error {
	if asJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		return encoder.Encode(answer)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	asText(table, answer)
	return table.Flush()
}
