package kubeapi

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

const (
	// pageSize bounds what the server holds in memory for one request.
	pageSize = "500"
	// listTimeout is twice what the server allows itself.
	listTimeout = 2 * time.Minute

	// The fields of every list, and of its ListMeta.
	listMeta, listItems           = 1, 2
	listVersion, listContinuation = 2, 3
)

// A Collection names the objects to list or follow.
type Collection struct {
	// Path is such as /api/v1/pods.
	Path string
	// FieldSelector and LabelSelector, where set, narrow it on the server.
	FieldSelector, LabelSelector string
	// Custom marks a custom resource.
	Custom bool
}

// A format is an encoding that the server answers in.
type format struct {
	mediaType  string
	readList   func(body io.Reader, visit func(Object)) (Message, error)
	readEvents func(body io.Reader, visit func(event string, object Object)) error
}

func (c Collection) format() format {
	if c.Custom {
		return jsonFormat
	}
	return format{protobufType, readList, readEvents}
}

// request returns a GET of the collection, with those parameters that are set.
func (c Collection) request(parameters map[string]string) request {
	parameters["fieldSelector"], parameters["labelSelector"] = c.FieldSelector, c.LabelSelector
	query := url.Values{}
	for name, value := range parameters {
		if value != "" {
			query.Set(name, value)
		}
	}
	return request{method: http.MethodGet, path: c.Path, query: query, accept: c.format().mediaType}
}

// List calls visit with each object of a collection as it is now.
func (c *Client) List(ctx context.Context, collection Collection, visit func(Object)) error {
	_, err := c.list(ctx, collection, false, visit)
	return err
}

// list visits the newest state or, if cached is true, whichever the server has
// at hand. It returns that state's version.
func (c *Client) list(ctx context.Context, collection Collection, cached bool, visit func(Object)) (string, error) {
	parameters := map[string]string{"limit": pageSize}
	if cached {
		parameters["resourceVersion"] = "0"
	}
	for {
		meta, err := c.page(ctx, collection, parameters, visit)
		if err != nil || meta.Is(listContinuation, "") {
			return meta.Text(listVersion), err
		}
		parameters = map[string]string{"limit": pageSize, "continue": meta.Text(listContinuation)}
	}
}

// currentVersion returns the newest resource version, for the price of one object.
func (c *Client) currentVersion(ctx context.Context, collection Collection, timeout time.Duration) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	meta, err := c.page(ctx, collection, map[string]string{"limit": "1"}, func(Object) {})
	return meta.Text(listVersion), err
}

// cachedVersion returns the resource version of the cache that serves watches.
func (c *Client) cachedVersion(ctx context.Context, collection Collection) (string, error) {
	collection.FieldSelector = "metadata.name=-" // The cache ignores a limit, and no object has this name.
	meta, err := c.page(ctx, collection, map[string]string{"resourceVersion": "0"}, func(Object) {})
	return meta.Text(listVersion), err
}

func (c *Client) page(ctx context.Context, collection Collection, parameters map[string]string, visit func(Object)) (meta Message, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	err = c.stream(ctx, collection.request(parameters), func(body io.Reader) error {
		meta, err = collection.format().readList(body, visit)
		return err
	})
	return meta, err
}

// readList takes a list apart as it arrives, so that only one of its objects
// is ever in memory. It returns the ListMeta.
func readList(body io.Reader, visit func(Object)) (Message, error) {
	r := &wireReader{from: bufio.NewReaderSize(body, 64<<10)}
	if magic := r.bytes(uint64(len(envelopeMagic))); r.err == nil && string(magic) != envelopeMagic {
		return nil, errNotProtobuf
	}
	field, size := r.header()
	for ; r.err == nil && field != envelopeContent; field, size = r.header() {
		r.bytes(size)
	}
	var meta Message
	for end := r.offset + size; r.err == nil && r.offset < end; {
		field, size := r.header()
		switch value := r.bytes(size); {
		case r.err != nil:
		case field == listMeta:
			meta = slices.Clone(value)
		case field == listItems:
			visit(Object{Message: value})
		}
	}
	if r.err != nil {
		return nil, fmt.Errorf("the list broke off: %w", r.err)
	}
	// The server counts a request as aborted unless it is read to its end.
	_, _ = io.CopyN(io.Discard, r.from, 1<<10)
	return meta, nil
}

// watch calls visit with each event after a resource version, for about as
// long as asked. It calls opened once the server has taken the request.
func (c *Client) watch(ctx context.Context, collection Collection, version string, length time.Duration, opened func(), visit func(event string, object Object)) error {
	// The server ends the watch. The deadline is for one that never does.
	ctx, cancel := context.WithTimeout(ctx, length+requestTimeout)
	defer cancel()
	r := collection.request(map[string]string{
		"watch": "true", "allowWatchBookmarks": "true", "resourceVersion": version,
		"timeoutSeconds": strconv.Itoa(max(1, int(length.Seconds()))),
	})
	return c.stream(ctx, r, func(body io.Reader) error {
		opened()
		return collection.format().readEvents(body, visit)
	})
}

// readEvents reads WatchEvent messages, each after its length.
func readEvents(body io.Reader, visit func(event string, object Object)) error {
	const eventType, eventObject, rawExtension = 1, 2, 1
	r := &wireReader{from: bufio.NewReaderSize(body, 32<<10)}
	for {
		length := r.bytes(4)
		if errors.Is(r.err, io.EOF) {
			return nil
		}
		var event Message
		if r.err == nil {
			event = r.bytes(uint64(binary.BigEndian.Uint32(length)))
		}
		if r.err != nil {
			return fmt.Errorf("the watch broke off: %w", r.err)
		}
		object, err := unwrap(event.Get(eventObject).Get(rawExtension))
		if err != nil {
			return err
		}
		if event.Is(eventType, "ERROR") {
			return readStatus(object)
		}
		visit(event.Text(eventType), object)
	}
}

// A wireReader reads protobuf from a stream. After an error it reads nothing.
type wireReader struct {
	from   *bufio.Reader
	offset uint64
	buffer []byte
	err    error
}

// header reads the number and size of a field that is a message or a string.
func (r *wireReader) header() (field protowire.Number, size uint64) {
	field, kind := protowire.DecodeTag(r.varint())
	if r.err == nil && kind != protowire.BytesType {
		r.err = errNotProtobuf
	}
	return field, r.varint()
}

func (r *wireReader) varint() (n uint64) {
	if r.err == nil {
		n, r.err = binary.ReadUvarint(r.from)
		r.offset += uint64(protowire.SizeVarint(n))
	}
	return n
}

// bytes returns the next bytes, which stay valid until the next call.
func (r *wireReader) bytes(size uint64) Message {
	if r.err == nil && size > maxObjectSize {
		r.err = fmt.Errorf("an object of %d bytes is above the limit of %d", size, maxObjectSize)
	}
	if r.err != nil {
		return nil
	}
	r.buffer = slices.Grow(r.buffer[:0], int(size))[:size]
	_, r.err = io.ReadFull(r.from, r.buffer)
	r.offset += size
	return r.buffer
}
