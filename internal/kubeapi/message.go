package kubeapi

import (
	"bytes"
	"errors"
	"iter"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// A Message is a protobuf message, or a string, as it came over the wire.
// Reading a field skips the others without decoding them. Field numbers are in
// the generated.proto files of k8s.io/api, and never change. A field that is
// absent reads as zero.
type Message []byte

// Fields yields, in order, each field that is a message or a string.
func (m Message) Fields() iter.Seq2[int, Message] {
	return func(yield func(int, Message) bool) {
		for rest := m; len(rest) > 0; {
			number, kind, value, size := nextField(rest)
			if size < 0 || kind == protowire.BytesType && !yield(number, value) {
				return
			}
			rest = rest[size:]
		}
	}
}

// nextField splits off m's first field. Its size is negative if m is malformed.
func nextField(m Message) (number int, kind protowire.Type, value Message, size int) {
	tag, kind, tagSize := protowire.ConsumeTag(m)
	if tagSize < 0 {
		return 0, 0, nil, -1
	}
	value = m[tagSize:]
	if kind == protowire.BytesType {
		value, size = protowire.ConsumeBytes(value)
	} else {
		size = protowire.ConsumeFieldValue(tag, kind, value)
	}
	if size < 0 {
		return 0, 0, nil, -1
	}
	return int(tag), kind, value, tagSize + size
}

// All yields each element of a repeated field.
func (m Message) All(field int) iter.Seq[Message] {
	return func(yield func(Message) bool) {
		for number, value := range m.Fields() {
			if number == field && !yield(value) {
				return
			}
		}
	}
}

// Get returns a field that is a message or a string. It is nil only if absent.
func (m Message) Get(field int) Message {
	for value := range m.All(field) {
		return value
	}
	return nil
}

// Text returns a copy of a string field.
func (m Message) Text(field int) string { return string(m.Get(field)) }

// Is reports whether a string field holds text.
func (m Message) Is(field int, text string) bool { return string(m.Get(field)) == text }

// Int returns an integer field. A boolean is 0 or 1.
func (m Message) Int(field int) int64 {
	for len(m) > 0 {
		number, kind, value, size := nextField(m)
		if size < 0 {
			break
		}
		if number == field && kind == protowire.VarintType {
			n, _ := protowire.ConsumeVarint(value)
			return int64(n)
		}
		m = m[size:]
	}
	return 0
}

// Map yields the keys and values of a map field.
func (m Message) Map(field int) iter.Seq2[Message, Message] {
	return func(yield func(Message, Message) bool) {
		for entry := range m.All(field) {
			if !yield(entry.Get(1), entry.Get(2)) {
				return
			}
		}
	}
}

// An Object is an API object of any kind. Its bytes are reused for the next
// one, so copy what you keep.
type Object struct {
	// Message has only the metadata of a custom resource.
	Message
	// JSON is the whole of a custom resource, and nil for a built-in kind.
	JSON []byte
}

const objectMeta = 1

// Meta returns the object's ObjectMeta.
func (o Object) Meta() Message { return o.Get(objectMeta) }

// Spec returns the spec of a kind that has one.
func (o Object) Spec() Message { return o.Get(2) }

// Status returns the status of a kind that has one.
func (o Object) Status() Message { return o.Get(3) }

// Name returns the object's name.
func (o Object) Name() string { return o.Meta().Text(1) }

// Namespace returns the object's namespace, if its kind has one.
func (o Object) Namespace() string { return o.Meta().Text(3) }

// UID tells the object from earlier ones of the same name.
func (o Object) UID() string { return o.Meta().Text(5) }

// Created returns when the object was created.
func (o Object) Created() time.Time { return time.Unix(o.Meta().Get(8).Int(1), 0).UTC() }

// Labels yields the object's labels.
func (o Object) Labels() iter.Seq2[Message, Message] { return o.Meta().Map(11) }

// Annotations yields the object's annotations.
func (o Object) Annotations() iter.Seq2[Message, Message] { return o.Meta().Map(12) }

// Key returns "namespace/name", or the name of an object with no namespace.
func (o Object) Key() string {
	if namespace := o.Namespace(); namespace != "" {
		return namespace + "/" + o.Name()
	}
	return o.Name()
}

func (o Object) resourceVersion() string { return o.Meta().Text(6) }

// Kubernetes wraps each top-level object in these bytes and a runtime.Unknown.
const (
	envelopeMagic   = "k8s\x00"
	envelopeContent = 2
)

var errNotProtobuf = errors.New("the answer is not Kubernetes' protobuf; check that the address is the API server's")

func unwrap(envelope []byte) (Object, error) {
	unknown, ok := bytes.CutPrefix(envelope, []byte(envelopeMagic))
	if !ok {
		return Object{}, errNotProtobuf
	}
	return Object{Message: Message(unknown).Get(envelopeContent)}, nil
}
