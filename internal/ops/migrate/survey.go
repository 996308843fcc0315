package migrate

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"twill/subnet"
	"twill/subnet/kube"
)

// A survey is what the checks found, before anything is changed.
type survey struct {
	*cluster
	// flannel is Flannel's template, whether or not it is the one in use. In an
	// upgrade or a new installation, it is twill's.
	flannel          template
	flags            map[string]string
	config           *subnet.Config
	annotationPrefix string
	kubernetes       string
	nodes            []string
	// withoutTCX names the nodes on which starting the fast path can cost a packet.
	withoutTCX []string
	// leaving holds the backend of each node that does not run the configured one.
	leaving map[string]string
	// Notes are differences to know of. An obstacle stops the command.
	notes, obstacles []string
}

func (s *survey) note(format string, args ...any) {
	s.notes = append(s.notes, fmt.Sprintf(format, args...))
}

func (s *survey) refuse(format string, args ...any) {
	s.obstacles = append(s.obstacles, fmt.Sprintf(format, args...))
}

// survey reads what both directions depend on.
func (c *cluster) survey(ctx context.Context, t template) (s *survey, err error) {
	s = &survey{cluster: c, flannel: t, leaving: map[string]string{}}
	if err := s.readVersion(ctx); err != nil {
		return nil, err
	}
	if s.nodes, err = c.nodes(ctx); err != nil {
		return nil, err
	}
	if s.flags, err = c.flags(s.flannel); err == nil {
		s.annotationPrefix, err = kube.AnnotationPrefix(s.flags["kube-annotation-prefix"])
	}
	if err != nil {
		return nil, fmt.Errorf("twill's agent would refuse the flags of %s: %w", describe(c.daemonSet), err)
	}
	if s.flags["kube-subnet-mgr"] != "true" {
		return nil, fmt.Errorf("%s keeps its leases in etcd; change its image by hand, as docs/migrating.md says", describe(c.daemonSet))
	}
	source, text, err := s.readFile(ctx, s.flannel.agent().list("volumeMounts"), s.flags["net-config-path"])
	if err == nil {
		s.config, err = subnet.ParseConfig(source, text)
	}
	if err == nil && s.config.BackendOptions == nil {
		err = s.followNodes(ctx)
	}
	return s, err
}

// followNodes takes the backend from the nodes, as the agents will where the configuration names none.
func (s *survey) followNodes(ctx context.Context) error {
	all, err := list[node](ctx, s.api, "/api/v1/nodes")
	leases := make([]*subnet.Lease, len(all))
	for i, n := range all {
		leases[i] = &subnet.Lease{Backend: n.Metadata.Annotations[s.annotationPrefix+"backend-type"]}
		leases[i].Endpoints[subnet.IPv4].PublicIP, _ = netip.ParseAddr(n.Metadata.Annotations[s.annotationPrefix+"public-ip"]) // A node without one runs nothing.
	}
	s.config = s.config.Following(slices.Values(leases))
	return err
}

func (s *survey) readVersion(ctx context.Context) error {
	server, err := get[struct{ GitVersion string }](ctx, s.api, "/version")
	s.kubernetes = server.GitVersion
	return err
}

// readFile reads a file that a container gets from a ConfigMap.
func (s *survey) readFile(ctx context.Context, mounts []tree, file string) (source string, text []byte, err error) {
	err = fmt.Errorf("%s comes from no ConfigMap, so it cannot be checked; put it in one", file)
	for _, from := range s.flannel.sources(mounts, file) {
		configMap, getErr := get[tree](ctx, s.api, pathOf(s.configMap(from.configMap)))
		if getErr != nil && !apierrors.IsNotFound(getErr) {
			return "", nil, getErr
		}
		if data := configMap.at("data"); data[from.key] != nil {
			source, text, err = from.key+" in the ConfigMap "+from.configMap, []byte(data.text(from.key)), nil
		}
	}
	return source, text, err
}

// report prints the findings, and fails if there is an obstacle.
func (s *survey) report() error {
	for _, note := range s.notes {
		s.printLine("note: %s", note)
	}
	for _, obstacle := range s.obstacles {
		s.printLine("obstacle: %s", obstacle)
	}
	if len(s.obstacles) > 0 {
		return fmt.Errorf("nothing was changed; remove the obstacles above (%d) and run this again", len(s.obstacles))
	}
	return nil
}

func (s *survey) printFacts(from, to template) {
	s.printLine("cluster:  %s, Kubernetes %s", s.Server.Host, s.kubernetes)
	s.printLine("agents:   %s, on %d nodes", describe(s.daemonSet), len(s.nodes))
	s.printLine("network:  %s, with the backend %s", s.config.Networks, s.config.BackendType)
	s.printLine("from:     %s", from.agent().text("image"))
	s.printLine("to:       %s", to.agent().text("image"))
}
