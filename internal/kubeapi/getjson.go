package kubeapi

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/url"
)

// GetJSON reads an object, or a page of a list, into the fields that T has. It
// suits a rare question: a watch should use protobuf.
func GetJSON[T any](ctx context.Context, c *Client, path string, query url.Values) (*T, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	object := new(T)
	err := c.stream(ctx, request{method: http.MethodGet, path: path, query: query, accept: "application/json"}, func(body io.Reader) error {
		return json.NewDecoder(body).Decode(object)
	})
	if err != nil {
		return nil, err
	}
	return object, nil
}
