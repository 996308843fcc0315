package agent

import (
	"context"
	"time"

	"twill/internal/lookup"
	"twill/internal/status"
)

// lookupTimeout leaves the asker time to hear that the API server is away.
const lookupTimeout = 8 * time.Second

// lookup resolves the names in a question of `twill doctor` or `twill policy explain`.
func (a *Agent) lookup(ctx context.Context, query lookup.Query) (lookup.Plan, error) {
	s, _, err := a.status(ctx, status.Request{Peers: true})
	if err != nil {
		return lookup.Plan{}, err
	}
	resolver := lookup.Resolver{NoAPI: lookup.ErrNoKubernetes, Locate: s.Locate}
	if a.options.Watches != nil {
		resolver.API = a.options.Watches.Client()
	}
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	return resolver.Resolve(ctx, query)
}
