package migrate

import (
	"encoding/json"
	"slices"
)

// A tree is a JSON object. Pod templates are edited as trees, so that fields
// which twill has never heard of come through unchanged.
type tree map[string]any

func asTree(value any) tree {
	if t, ok := value.(tree); ok {
		return t
	}
	t, _ := value.(map[string]any)
	return t
}

// at returns the object at a path, or nil.
func (t tree) at(path ...string) tree {
	for _, key := range path {
		t = asTree(t[key])
	}
	return t
}

// ensure is at, and makes what is missing.
func (t tree) ensure(path ...string) tree {
	for _, key := range path {
		if t.at(key) == nil {
			t[key] = tree{}
		}
		t = t.at(key)
	}
	return t
}

func (t tree) text(key string) string {
	text, _ := t[key].(string)
	return text
}

func (t tree) name() string { return t.text("name") }

func (t tree) texts(key string) []string {
	return items(t[key], func(item any) string { text, _ := item.(string); return text })
}

func (t tree) list(key string) []tree { return items(t[key], asTree) }

func items[T any](value any, convert func(any) T) []T {
	list, _ := value.([]T)
	decoded, _ := value.([]any)
	for _, item := range decoded {
		list = append(list, convert(item))
	}
	return slices.Clone(list)
}

// find returns the item of a list whose field has a value, or nil.
func (t tree) find(key, field, value string) tree {
	for _, item := range t.list(key) {
		if item.text(field) == value {
			return item
		}
	}
	return nil
}

// add appends to a list each item whose field has a value that the list lacks.
func (t tree) add(key, field string, more ...tree) {
	for _, item := range more {
		if t.find(key, field, item.text(field)) == nil {
			t[key] = append(t.list(key), item)
		}
	}
}

func (t tree) remove(keys ...string) {
	for _, key := range keys {
		delete(t, key)
	}
}

func (t tree) bytes() []byte {
	text, _ := json.Marshal(t) // It holds nothing but JSON's own types.
	return text
}

func (t tree) clone() (clone tree) {
	_ = json.Unmarshal(t.bytes(), &clone) // It has just been encoded.
	return clone
}
