package subnet

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"twill/internal/suggest"
)

// Keys reads one JSON object of the configuration, key by key and in any
// letter case. It remembers the first error, and the keys that nobody asked for.
type Keys struct {
	path   string
	values []keyValue
	asked  []string
	nested []*Keys
	err    error
}

type keyValue struct {
	key   string
	value json.RawMessage
}

// ReadKeys starts reading a JSON object. Empty text is an empty object. Path
// names the object in messages, such as "Backend".
func ReadKeys(path string, text []byte) *Keys {
	keys := &Keys{path: path}
	if len(text) == 0 {
		return keys
	}
	var whole json.RawMessage
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(text, &whole)); ok {
		line := 1 + bytes.Count(text[:syntax.Offset], []byte("\n"))
		keys.Fail("", "line %d: %v; correct the JSON, and save it as UTF-8", line, syntax)
		return keys
	}
	// Decoding into a map would hide a key that is given twice. The text is
	// valid, so the decoder cannot fail.
	decoder := json.NewDecoder(bytes.NewReader(whole))
	if first, _ := decoder.Token(); first != json.Delim('{') {
		keys.Fail("", "want a JSON object, in braces")
		return keys
	}
	for decoder.More() {
		key, _ := decoder.Token()
		given := keyValue{key: fmt.Sprint(key)}
		_ = decoder.Decode(&given.value)
		keys.values = append(keys.values, given)
	}
	return keys
}

// A Value is a type that a key can hold.
type Value interface {
	bool | int | uint32 | string | []string | netip.Addr | Networks | json.RawMessage | []json.RawMessage
}

// Get stores a key's value in target, and reports whether the key was given.
// Otherwise target keeps its default.
func Get[T Value](keys *Keys, key string, target *T) bool {
	keys.asked = append(keys.asked, key)
	var found *keyValue
	for i, given := range keys.values {
		if !strings.EqualFold(given.key, key) || string(given.value) == "null" {
			continue
		}
		if found != nil && !bytes.Equal(found.value, given.value) {
			keys.Fail(key, "given twice, as %q and %q; keep one", found.key, given.key)
		}
		found = &keys.values[i]
	}
	if found == nil {
		return false
	}
	// The value stays out of the message: it may be a secret.
	err := json.Unmarshal(found.value, target)
	if _, mismatch := errors.AsType[*json.UnmarshalTypeError](err); mismatch {
		keys.Fail(key, "want %s", describe(reflect.TypeFor[T]()))
	} else if err != nil {
		keys.Fail(key, "%v", err)
	}
	return true
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Bool:
		return "true or false, without quotes"
	case reflect.Int:
		return "a whole number, without quotes"
	case reflect.Uint32:
		return "a whole number from 0 to 4294967295, without quotes"
	case reflect.Slice:
		return "a list, in square brackets"
	default:
		return "text, in double quotes"
	}
}

// Int reads a number that must lie between low and high. Zero means "not set",
// as it does to Flannel, unless the range holds it.
func (k *Keys) Int(key string, fallback, low, high int) int {
	var value int
	if !Get(k, key, &value) || value == 0 && low > 0 {
		return fallback
	}
	if value < low || value > high {
		k.Fail(key, "%d is out of range; use %d to %d", value, low, high)
	}
	return value
}

// Nested starts reading an object found under key. Its errors and unknown keys
// count as k's own.
func (k *Keys) Nested(key string, text []byte) *Keys {
	nested := ReadKeys(k.name(key), text)
	k.nested = append(k.nested, nested)
	return nested
}

// apart returns a reader for some keys whose errors don't count as k's own.
func (k *Keys) apart(keys ...string) *Keys {
	k.Ignore(keys...)
	return &Keys{path: k.path, values: k.values}
}

// Ignore accepts keys that mean nothing here.
func (k *Keys) Ignore(keys ...string) { k.asked = append(k.asked, keys...) }

// Fail records that a key's value is wrong. The message should say how to fix it.
func (k *Keys) Fail(key, format string, args ...any) {
	if k.err != nil {
		return
	}
	k.err = fmt.Errorf(format, args...)
	if name := k.name(key); name != "" {
		k.err = fmt.Errorf("%s: %w", name, k.err)
	}
}

func (k *Keys) name(key string) string { return strings.Trim(k.path+"."+key, ".") }

// Err returns the first error.
func (k *Keys) Err() error {
	err := k.err
	for _, nested := range k.nested {
		if err == nil {
			err = nested.Err()
		}
	}
	return err
}

// Warnings names each key that nobody asked for, with the nearest known one.
func (k *Keys) Warnings() []string {
	var warnings []string
	for _, given := range k.values {
		if slices.ContainsFunc(k.asked, func(key string) bool { return strings.EqualFold(key, given.key) }) {
			continue
		}
		warning := fmt.Sprintf("unknown key %q is ignored", k.name(given.key))
		if nearest := suggest.Nearest(given.key, k.asked); nearest != "" {
			warning += fmt.Sprintf("; the nearest known key is %q", k.name(nearest))
		}
		warnings = append(warnings, warning)
	}
	for _, nested := range k.nested {
		warnings = append(warnings, nested.Warnings()...)
	}
	return warnings
}
