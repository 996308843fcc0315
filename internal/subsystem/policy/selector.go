package policy

import "slices"

// A Label is a key with its value.
type Label struct{ Key, Value string }

// Labels is a list, which for a pod's handful is smaller and faster than a map.
type Labels []Label

func (l Labels) get(key string) (value string, found bool) {
	for _, label := range l {
		if label.Key == key {
			return label.Value, true
		}
	}
	return "", false
}

// A Selector matches the labels that meet all its requirements.
type Selector []Requirement

// A Requirement is one of a selector's matchExpressions, or of its matchLabels
// written as one.
type Requirement struct {
	Key, Operator string
	Values        []string
}

// Matches reports whether labels meet every requirement.
func (s Selector) Matches(labels Labels) bool {
	for i := range s {
		if !s[i].matches(labels) {
			return false
		}
	}
	return true
}

func (r *Requirement) matches(labels Labels) bool {
	value, found := labels.get(r.Key)
	switch r.Operator {
	case "In":
		return found && slices.Contains(r.Values, value)
	case "NotIn":
		return !found || !slices.Contains(r.Values, value)
	case "Exists":
		return found
	case "DoesNotExist":
		return !found
	default:
		return false
	}
}
