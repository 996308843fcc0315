package agent

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"twill/internal/backoff"
	"twill/internal/journal"
	"twill/internal/kubeapi"
	"twill/internal/model"
)

const (
	// eventAfter is how long a problem must last to be worth an operator's time.
	eventAfter = 5 * time.Second
	// Past a burst, Events are spaced out.
	eventBurst    = 10
	eventInterval = time.Minute
	// maxEventMessage is what the API server takes.
	maxEventMessage = 1024
)

// postEvents puts each lasting problem of this node on its Node, as an Event.
// Problems with peers stay in the log: every node would say the same.
func (a *Agent) postEvents(ctx context.Context, _ func()) error {
	client, err := kubeapi.New(a.options.Kubernetes)
	if err != nil {
		return err
	}
	limit := rate.NewLimiter(rate.Every(eventInterval), eventBurst)
	var posted []journal.Problem
	for {
		before := slices.DeleteFunc(a.journal.Problems(), func(p journal.Problem) bool { return model.IsPeerSubject(p.Subject) })
		posted = slices.DeleteFunc(posted, func(p journal.Problem) bool { return !slices.ContainsFunc(before, p.Same) })
		if len(before) == len(posted) {
			select {
			case <-ctx.Done():
				return nil
			case <-a.journal.News():
				continue
			}
		}
		backoff.Sleep(ctx, eventAfter)
		var node string
		if a.inspect(ctx, func(*model.Pass) { node = a.view.Own.Name }) != nil {
			return nil // The agent is stopping.
		}
		for _, problem := range a.journal.Problems() {
			if node == "" || !slices.ContainsFunc(before, problem.Same) || slices.ContainsFunc(posted, problem.Same) || !limit.Allow() {
				continue
			}
			// The problem may be that the API server is away, and it is in the log anyway.
			if err := client.Create(ctx, "/api/v1/namespaces/default/events", eventOf(node, problem)); err != nil {
				a.options.Log.Debug("cannot post an Event", "error", err)
				continue
			}
			posted = append(posted, problem)
		}
	}
}

func eventOf(node string, problem journal.Problem) []byte {
	type object = map[string]string
	event, _ := json.Marshal(struct { // Strings and times always encode.
		Metadata       object    `json:"metadata"`
		InvolvedObject object    `json:"involvedObject"`
		Source         object    `json:"source"`
		Type           string    `json:"type"`
		Reason         string    `json:"reason"`
		Message        string    `json:"message"`
		First          time.Time `json:"firstTimestamp"`
		Last           time.Time `json:"lastTimestamp"`
	}{
		Metadata: object{"generateName": "twill-"},
		// `kubectl describe node` finds Events whose UID is the Node's name, as the kubelet's are.
		InvolvedObject: object{"apiVersion": "v1", "kind": "Node", "name": node, "uid": node},
		Source:         object{"component": "twill", "host": node},
		Type:           "Warning", Reason: "PodNetworkProblem",
		Message: fmt.Sprintf("%.*s", maxEventMessage, problem.Subject+": "+problem.Message),
		First:   problem.Since, Last: time.Now(),
	})
	return event
}
