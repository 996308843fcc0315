package main

import (
	"encoding/json"
	"io"
	"text/tabwriter"
)

func printAnswer[T any](w io.Writer, answer T, asJSON bool, asText func(io.Writer, T)) error {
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
