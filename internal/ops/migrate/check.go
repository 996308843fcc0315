package migrate

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"

	"twill/backend/catalog"
	"twill/internal/ops/install"
)

var (
	oldestKernel = version.MajorMinor(6, 1)
	// oldestWithTCX attaches the fast path without a qdisc, whose arrival drops packets.
	oldestWithTCX = version.MajorMinor(6, 6)
	// oldestWithNodeTokens is the first Kubernetes whose tokens name their node.
	oldestWithNodeTokens = version.MajorMinor(1, 30)
	testedFlannel        = version.MajorMinor(0, 28)
	// flannelBackends are those that both have.
	flannelBackends = []string{"vxlan", "host-gw", "wireguard", "ipsec", "ipip", "udp", "alloc", "extension"}
)

func (s *survey) checkBackend() {
	_, warnings, err := catalog.New(s.config)
	if err != nil {
		s.refuse("%v", err)
	}
	s.notes = slices.Concat(s.notes, s.config.Warnings, warnings)
	if s.config.BackendType == "extension" {
		s.note("the extension's commands will run through sh in twill's image, whose root is read-only")
	}
}

func (s *survey) noteGap() {
	if kind := s.config.BackendType; kind == "wireguard" || kind == "ipsec" || kind == "udp" {
		s.note("with the %s backend, each node's pods are cut off from other nodes while its agent is replaced", kind)
	}
}

func (s *survey) checkConflist(ctx context.Context) error {
	found := s.flannel.installation()
	if found.binDir == "" {
		s.note("the DaemonSet installs no CNI plugin, so the nodes keep the one that they have")
	}
	if found.conflist == "" {
		s.note("the DaemonSet installs no conflist, so the nodes' own was not checked; docs/cni.md lists the keys that twill refuses")
		return nil
	}
	source, text, err := s.readFile(ctx, found.mounts.list("volumeMounts"), found.conflist)
	if err != nil {
		return err
	}
	conflist, err := install.ParseConflist(text)
	if err != nil {
		s.refuse("%s: %v", source, err)
	}
	for _, warning := range conflist.Warnings {
		s.note("%s: %s", source, warning)
	}
	return nil
}

func (s *survey) checkNodes(ctx context.Context) error {
	all, err := list[node](ctx, s.api, "/api/v1/nodes")
	if err != nil {
		return err
	}
	var unready, old, otherBackend []string
	for _, n := range all {
		name := n.Metadata.Name
		if !slices.Contains(s.nodes, name) {
			continue
		}
		if !n.Status.Conditions.ready() && !s.template().runsTwill() && s.record == nil {
			unready = append(unready, name)
		}
		if kernel, err := version.ParseGeneric(n.Status.NodeInfo.KernelVersion); err == nil && kernel.LessThan(oldestWithTCX) {
			if s.withoutTCX = append(s.withoutTCX, name); kernel.LessThan(oldestKernel) {
				old = append(old, name)
			}
		}
		if running := n.Metadata.Annotations[s.annotationPrefix+"backend-type"]; running != "" && running != s.config.BackendType {
			otherBackend, s.leaving[name] = append(otherBackend, name+" ("+running+")"), running
		}
	}
	if len(s.nodes) == 0 && !s.upgrading() {
		s.refuse("%s has no pod on any node; install twill afresh instead", describe(s.daemonSet))
	}
	if len(unready) > 0 {
		s.refuse("not Ready: %s; bring those nodes back, or delete their Nodes", some(unready))
	}
	if len(otherBackend) > 0 && s.upgrading() {
		s.note("the new agents change to the backend %s, as %s says, on %s", s.config.BackendType, s.config.Source, some(otherBackend))
	} else if len(otherBackend) > 0 {
		s.refuse("to twill, %s means the backend %s, but another runs on %s; set Backend.Type to the one that runs",
			s.config.Source, s.config.BackendType, some(otherBackend))
	}
	if len(old) > 0 {
		s.note("twill is not tested on kernels before %s, which run on %s", oldestKernel, some(old))
	}
	return nil
}

func some(names []string) string {
	const shown = 5
	if len(names) > shown {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
	}
	return strings.Join(names, ", ")
}

func (s *survey) checkDaemonSet() {
	agent := s.flannel.agent()
	image, _, _ := strings.Cut(agent.text("image"), "@")
	if release, err := version.ParseGeneric(image[strings.LastIndex(image, ":")+1:]); err != nil || release.Major() != testedFlannel.Major() || release.Minor() != testedFlannel.Minor() {
		s.note("the takeover is tested from Flannel v%s, and this image is %s", testedFlannel, image)
	}
	if s.flags["healthz-port"] == "0" {
		s.note("twill will serve its probes and metrics on port %d of each node; if that is taken, pass --healthz-port", s.HealthPort)
	}
	if limit := agent.at("resources", "limits").text("memory"); limit != "" {
		s.note("the agent keeps its memory limit of %s, against which the fast path's maps count too", limit)
	}
	if s.flannel.hasContainer(netpolContainer) {
		s.note("the container %s stays, and goes on enforcing NetworkPolicies; remove it once twill does", netpolContainer)
	}
	if release := s.daemonSet.at("metadata", "annotations").text(releaseAnnotation); release != "" {
		s.note("the Helm release %s owns the DaemonSet: upgrade it to twill's chart next, or its next upgrade brings Flannel back", release)
	}
}

// canUseAdmissionPolicy reports whether the admission policy would work, and hinder nothing but the agent.
func (s *survey) canUseAdmissionPolicy() bool {
	if server, err := version.ParseGeneric(s.kubernetes); err != nil || server.LessThan(oldestWithNodeTokens) {
		s.note("there will be no admission policy, which needs Kubernetes %s", oldestWithNodeTokens)
		return false
	}
	others := slices.DeleteFunc(s.flannel.spec().list("containers"), func(container tree) bool {
		return container.name() == s.flannel.agent().name() || container.name() == netpolContainer
	})
	if len(others) > 0 || s.flannel.account() == "default" || s.flags["kubeconfig-file"] != "" {
		s.note("there will be no admission policy, since the agent has no ServiceAccount to itself")
		return false
	}
	return true
}

// checkFlannelCanRun finds what was set for twill that Flannel cannot read.
func (s *survey) checkFlannelCanRun() {
	if !slices.Contains(flannelBackends, s.config.BackendType) {
		s.refuse("%s: Flannel has no backend %s; change to one that it has first", s.config.Source, s.config.BackendType)
	}
	var keys struct {
		Network, IPv6Network string
		Backend              *struct{ Type string }
	}
	if err := json.Unmarshal([]byte(s.config.Text), &keys); err != nil || keys.Network+keys.IPv6Network == "" || keys.Backend == nil && s.config.BackendType != "udp" {
		s.refuse("%s: Flannel needs Backend, and Network or IPv6Network as one range each; set them", s.config.Source)
	}
	if len(s.config.NoMasquerade) > 0 {
		s.note("Flannel ignores NoMasquerade")
	}
}
