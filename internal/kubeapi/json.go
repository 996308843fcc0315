package kubeapi

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/encoding/protowire"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Custom resources are served only as JSON.
var jsonFormat = format{"application/json", readJSONList, readJSONEvents}

// jsonObject keeps an object's JSON, and gives it its metadata in protobuf, so
// that Name, Labels and the rest work on every Object.
func jsonObject(text json.RawMessage) (Object, error) {
	var partial struct{ Metadata metav1.ObjectMeta }
	if err := json.Unmarshal(text, &partial); err != nil {
		return Object{}, err
	}
	meta, err := partial.Metadata.Marshal()
	return Object{Message: protowire.AppendBytes(protowire.AppendTag(nil, objectMeta, protowire.BytesType), meta), JSON: text}, err
}

// readJSONList is readList for JSON.
func readJSONList(body io.Reader, visit func(Object)) (Message, error) {
	decoder := json.NewDecoder(body)
	var meta metav1.ListMeta
	item := func() error {
		var text json.RawMessage
		if err := decoder.Decode(&text); err != nil {
			return err
		}
		object, err := jsonObject(text)
		if err == nil {
			visit(object)
		}
		return err
	}
	err := eachBetween(decoder, '{', func() error {
		switch key, err := decoder.Token(); {
		case err != nil:
			return err
		case key == "items":
			return eachBetween(decoder, '[', item)
		case key == "metadata":
			return decoder.Decode(&meta)
		}
		return decoder.Decode(new(json.RawMessage))
	})
	if err != nil {
		return nil, fmt.Errorf("the list broke off: %w", err)
	}
	return meta.Marshal()
}

// eachBetween calls read for each member of the array or object that comes next.
func eachBetween(decoder *json.Decoder, open json.Delim, read func() error) error {
	token, err := decoder.Token()
	if err == nil && token != open {
		err = fmt.Errorf("found %v in place of %v", token, open)
	}
	for err == nil && decoder.More() {
		err = read()
	}
	if err == nil {
		_, err = decoder.Token()
	}
	return err
}

// readJSONEvents is readEvents for JSON.
func readJSONEvents(body io.Reader, visit func(event string, object Object)) error {
	for decoder := json.NewDecoder(body); ; {
		var event struct {
			Type   string
			Object json.RawMessage
		}
		if err := decoder.Decode(&event); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("the watch broke off: %w", err)
		}
		if event.Type == "ERROR" {
			return readJSONStatus(event.Object)
		}
		object, err := jsonObject(event.Object)
		if err != nil {
			return err
		}
		visit(event.Type, object)
	}
}

func readJSONStatus(text []byte) *statusError {
	var status metav1.Status
	_ = json.Unmarshal(text, &status) // A proxy's page only leaves the message empty.
	return &statusError{code: int(status.Code), message: status.Message}
}
