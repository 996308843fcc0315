package subnet

import "bytes"

// TrimByteOrderMark removes what some Windows editors put before a text.
func TrimByteOrderMark(text []byte) []byte { return bytes.TrimPrefix(text, []byte("\uFEFF")) }
