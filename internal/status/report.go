package status

import (
	"encoding/json"
	"reflect"
	"strings"
)

// A Report is one subsystem's part of the status.
type Report struct {
	// Key and Details are its member of the JSON. A Section sets them.
	Key     string
	Details json.RawMessage
	Rows    []Row
	Metrics []Metric
	// Info holds its labels of twill_info.
	Info map[string]string
}

// A Row is one line of `twill status`, with tabs between its columns.
type Row struct {
	// List, if set, is the title of the list that the row is in. Other rows follow the node's own.
	List string `json:"list,omitempty"`
	Text string `json:"text"`
}

// A Section is the key of a subsystem's details. The agent and the commands
// share its declaration, and so its type.
type Section[T any] string

// Report begins a report with the details.
func (key Section[T]) Report(details T) (Report, error) {
	encoded, err := json.Marshal(details)
	return Report{Key: string(key), Details: encoded}, err
}

// Of returns the details, or zero if the status has none.
func (key Section[T]) Of(s Status) (details T) {
	_ = json.Unmarshal(s.Sections[string(key)], &details)
	return details
}

// A Metric is one sample. No label's values may grow with the cluster.
type Metric struct {
	// Name lacks the prefix "twill_", and a counter's suffix "_total".
	Name, Help string
	Counter    bool
	Value      float64
	Labels     map[string]string
}

// Gauge returns a gauge. Labels are names and values in turn.
func Gauge(name, help string, value int, labels ...string) Metric {
	metric := Metric{Name: name, Help: help, Value: float64(value), Labels: map[string]string{}}
	for i := 0; i < len(labels); i += 2 {
		metric.Labels[labels[i]] = labels[i+1]
	}
	return metric
}

// Bool returns a gauge that is 1 or 0.
func Bool(name, help string, value bool, labels ...string) Metric {
	if value {
		return Gauge(name, help, 1, labels...)
	}
	return Gauge(name, help, 0, labels...)
}

// Counter returns a counter.
func Counter(name, help string, value uint64, labels ...string) Metric {
	metric := Gauge(name, help, 0, labels...)
	metric.Counter, metric.Value = true, float64(value)
	return metric
}

// MarshalJSON puts the sections beside the node's own members.
func (s Status) MarshalJSON() ([]byte, error) {
	type own Status
	encoded, err := json.Marshal(own(s))
	if err != nil || len(s.Sections) == 0 {
		return encoded, err
	}
	sections, err := json.Marshal(s.Sections)
	if err != nil {
		return nil, err
	}
	sections[0] = ','
	return append(encoded[:len(encoded)-1], sections...), nil
}

// UnmarshalJSON takes each member that is not the node's own for a section.
func (s *Status) UnmarshalJSON(encoded []byte) error {
	type own Status
	if err := json.Unmarshal(encoded, (*own)(s)); err != nil {
		return err
	}
	if err := json.Unmarshal(encoded, &s.Sections); err != nil {
		return err
	}
	for field := range reflect.TypeFor[own]().Fields() {
		key, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		delete(s.Sections, key)
	}
	return nil
}
