package cni

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"twill/internal/suggest"
)

// commonKeys are those that the specification allows for any plugin.
var commonKeys = []string{"cniVersion", "cniVersions", "name", "type", "capabilities", "ipam", "dns", "args", "runtimeConfig", "prevResult"}

// An Object is a JSON object whose values pass through untouched.
type Object map[string]json.RawMessage

// Key returns a key as the object spells it, for encoding/json, and so every
// plugin, ignores letter case. It is empty if the object lacks the key.
func (o Object) Key(key string) string {
	if _, exact := o[key]; exact {
		return key
	}
	for given := range o {
		if strings.EqualFold(given, key) {
			return given
		}
	}
	return ""
}

// Text returns a key's value if it is a string.
func (o Object) Text(key string) string {
	var text string
	_ = json.Unmarshal(o[o.Key(key)], &text)
	return text
}

// WithoutNulls returns a copy in which a key whose value is null is absent.
func (o Object) WithoutNulls() Object {
	copied := Object{}
	for key, value := range o {
		if string(value) != "null" {
			copied[key] = value
		}
	}
	return copied
}

// Bytes returns the object as JSON.
func (o Object) Bytes() []byte { return encode(o) }

// Set gives a key a value.
func Set[T any](o Object, key string, value T) {
	delete(o, o.Key(key))
	o[key] = encode(value)
}

// SetDefault gives a key a value unless it has one.
func SetDefault[T any](o Object, key string, value T) {
	if o.Key(key) == "" {
		Set(o, key, value)
	}
}

func encode[T any](value T) []byte {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err) // Only plain data and JSON that was already parsed come here.
	}
	return text
}

// Decode reads the call's configuration into a struct, and warns of keys that
// the struct lacks.
func Decode[T any](call *Call) (T, error) { return DecodeAt[T](call, "", call.Config) }

// DecodeAt is Decode for the object that was found under path.
func DecodeAt[T any](call *Call, path string, text []byte) (T, error) {
	var config T
	if err := json.Unmarshal(text, &config); err != nil {
		return config, decodingError(path, err)
	}
	if call.Command == Add {
		for _, warning := range UnknownKeys[T](path, text) {
			call.Warn("%s", warning)
		}
	}
	return config, nil
}

// UnknownKeys describes each key of a JSON object that neither the struct T nor
// the specification has.
func UnknownKeys[T any](path string, text []byte) []string {
	var given Object
	_ = json.Unmarshal(text, &given) // What is no object has no keys.
	var known []string
	for _, field := range reflect.VisibleFields(reflect.TypeFor[T]()) {
		if key, _, _ := strings.Cut(field.Tag.Get("json"), ","); key != "" {
			known = append(known, key)
		}
	}
	known = append(known, commonKeys...)

	var warnings []string
	for _, key := range slices.Sorted(maps.Keys(given)) {
		// A key with a slash belongs to whoever owns the domain before it.
		if strings.Contains(key, "/") || slices.ContainsFunc(known, func(k string) bool { return strings.EqualFold(k, key) }) {
			continue
		}
		name := strings.TrimPrefix(path+"."+key, ".")
		warnings = append(warnings, fmt.Sprintf("unknown key %q is ignored; the nearest known key is %q", name, suggest.Nearest(key, known)))
	}
	return warnings
}

// DecodeSome reads a few keys of the call's configuration, and passes over the rest.
func DecodeSome[T any](call *Call) (T, error) {
	var config T
	if err := json.Unmarshal(call.Config, &config); err != nil {
		return config, decodingError("", err)
	}
	return config, nil
}
