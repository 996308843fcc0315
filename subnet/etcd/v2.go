package etcd

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
)

// checkV2 returns an error if the configuration is in etcd's v2 store, where
// Flannel kept it up to v0.17. The v3 API sees none of that store, so a network
// started there would hand out the subnets of the running one.
func (s *Store) checkV2(ctx context.Context) error {
	server := s.options.Server
	tlsConfig, err := server.tlsConfig()
	if err != nil {
		return nil //nolint:nilerr // Connecting reports it.
	}
	client := http.Client{Timeout: requestTimeout, Transport: &http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true}}
	for _, endpoint := range server.Endpoints {
		target, _ := url.JoinPath(endpoint, "v2/keys", s.configKey) // NewRequest refuses what this does.
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
		if err != nil {
			continue
		}
		if server.Username != "" {
			request.SetBasicAuth(server.Username, server.Password)
		}
		response, err := client.Do(request)
		if err != nil {
			continue
		}
		if _ = response.Body.Close(); response.StatusCode == http.StatusOK {
			return fmt.Errorf("%s is in etcd's v2 store, which Flannel used up to v0.17 and twill cannot read; copy it and the keys under %s to the v3 store, as docs/etcd.md shows",
				s.configKey, s.leaseDir)
		}
		break
	}
	return nil
}
