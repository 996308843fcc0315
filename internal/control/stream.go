package control

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
)

// A Stream is a question with any number of answers, for as long as both sides go on.
type Stream[Request, Response any] string

// An item is an answer, or else the stream's end with its error, if any.
type item[Response any] struct {
	Answer *Response `json:"answer,omitempty"`
	Error  string    `json:"error,omitempty"`
}

// Handle has the agent answer the question. Ctx ends when the asker leaves.
func (s Stream[Request, Response]) Handle(mux *http.ServeMux, answer func(ctx context.Context, request Request, send func(Response) error) error) {
	mux.HandleFunc("POST "+string(s), func(w http.ResponseWriter, r *http.Request) {
		var request Request
		// The server notices that the asker has left only once the body has been read to its end.
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequestSize))
		if err = errors.Join(err, json.Unmarshal(body, &request)); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		write := func(i item[Response]) error {
			return errors.Join(json.NewEncoder(w).Encode(i), http.NewResponseController(w).Flush())
		}
		var end item[Response]
		if err := answer(r.Context(), request, func(response Response) error { return write(item[Response]{Answer: &response}) }); err != nil {
			end.Error = err.Error()
		}
		_ = write(end) // It fails only if the asker left.
	})
}

// Call asks the running agent, and hands each answer to receive.
func (s Stream[Request, Response]) Call(ctx context.Context, request Request, receive func(Response) error) error {
	body, err := post(ctx, string(s), request, 0)
	if err != nil {
		return err
	}
	defer body.Close()
	for decoder := json.NewDecoder(body); ; {
		var i item[Response]
		switch err := decoder.Decode(&i); {
		case ctx.Err() != nil:
			return ctx.Err()
		case err != nil:
			return errors.New("the agent stopped before it had finished")
		case i.Error != "":
			return errors.New(i.Error)
		case i.Answer == nil:
			return nil
		}
		if err := receive(*i.Answer); err != nil {
			return err
		}
	}
}
