package migrate

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"twill/subnet"
)

// Takeover replaces Flannel with twill, one node at a time.
func Takeover(ctx context.Context, options Options) error {
	c, err := open(ctx, options)
	if err != nil {
		return err
	}
	if c.record == nil && c.template().runsTwill() {
		c.printLine("%s already runs twill; upgrade it with `twill install --cluster`.", describe(c.daemonSet))
		return nil
	}
	if c.Image = c.image(); c.Image == "" {
		return errNoImage
	}
	if err := checkImage(c.Image); err != nil {
		return err
	}
	return c.replaceAgents(ctx)
}

// upgrading reports whether twill runs, and no takeover is under way. One that
// is has left the strategy OnDelete, without the annotation that an upgrade adds.
func (c *cluster) upgrading() bool {
	takingOver := c.record != nil && c.held() && c.daemonSet.at("metadata", "annotations").text(strategyAnnotation) == ""
	return c.template().runsTwill() && !takingOver
}

// replaceAgents puts twill's image in the DaemonSet, in place of Flannel or of another twill.
func (c *cluster) replaceAgents(ctx context.Context) error {
	from := c.flannelTemplate()
	if c.upgrading() {
		from = c.template()
	}
	s, err := c.survey(ctx, from)
	if err != nil {
		return err
	}
	if !c.upgrading() {
		s.checkDaemonSet()
		s.noteGap()
	}
	s.checkBackend()
	secrets, err := s.checkPullSecrets(ctx)
	if err := cmp.Or(err, s.checkConflist(ctx), s.checkNodes(ctx)); err != nil {
		return err
	}
	access := c.access(c.template().account(), s.annotationPrefix)
	if wanted, err := s.wantsAdmissionPolicy(ctx, access); err != nil {
		return err
	} else if !wanted {
		access.admission = nil
	}
	twill := s.twillTemplate()

	s.printFacts(s.flannel, twill)
	c.printLine("plan:")
	c.printLine("  have each node pull twill's image and run it once, beside its agent")
	if !c.upgrading() {
		c.printLine("  save Flannel's template in %s, for `twill migrate --back`", describe(c.configMap(recordName)))
	}
	if c.upgrading() { // The old policy may refuse what the new agents write.
		access.rights, access.admission = append(access.rights, access.admission...), nil
	}
	c.printLine("  add %s", describeAll(slices.Concat(secrets, access.rights)))
	c.printLine("  put the image in the DaemonSet, with its selector, ConfigMap, flags and modes kept")
	c.printLine("  replace the agent on each node in turn, and wait until it is ready")
	if access.admission != nil {
		c.printLine("  add %s", describeAll(access.admission))
	}
	if err := s.report(); err != nil {
		return err
	}
	if !c.DryRun {
		if err := c.api.applyAll(ctx, secrets); err != nil {
			return err
		}
		if err := s.tryImage(ctx, twill); err != nil {
			return fmt.Errorf("%w. Nothing was changed; check --image, and that the node can pull it", err)
		}
		if err := s.takeOver(ctx, twill, access); err != nil {
			if c.upgrading() {
				return fmt.Errorf("%w. Run this again to carry on, or with the old --image to go back", err)
			}
			return fmt.Errorf("%w. Run this again to carry on, or `twill migrate --back` to return to Flannel", err)
		}
		c.printLine("Every node runs twill.")
	}
	c.printEnforcement(twill)
	return nil
}

// wantsAdmissionPolicy leaves an installation that has no admission policy without one.
func (s *survey) wantsAdmissionPolicy(ctx context.Context, access access) (bool, error) {
	if s.upgrading() {
		if _, err := get[tree](ctx, s.api, pathOf(access.admission[len(access.admission)-1])); apierrors.IsNotFound(err) {
			return false, nil
		} else if err != nil {
			return false, err
		}
	}
	return s.canUseAdmissionPolicy(), nil
}

// twillTemplate keeps whatever has been changed since an earlier run, such as a mode.
func (s *survey) twillTemplate() template {
	if s.template().runsTwill() {
		twill := s.template().withImage(s.Image)
		twill.addRequirements()
		twill.spec().add("imagePullSecrets", "name", s.pullSecrets()...)
		return twill
	}
	twill := s.convert(s.flannel, s.Image, s.flags)
	twill.spec().add("imagePullSecrets", "name", s.pullSecrets()...)
	if len(s.withoutTCX) > 0 {
		twill.agent().find("env", "name", fastPathVariable)["value"] = "off"
		s.note("the fast path starts off: before Linux %s, which %s run, turning it on can drop a few packets, once. To turn it on: %s",
			oldestWithTCX, some(s.withoutTCX), s.setEnv(twill, fastPathVariable+"=auto"))
	}
	return twill
}

// tryImage shows that every node can run the image before any loses its agent.
// It also keeps the pull out of a backend's gap, and --back needs the image too.
func (s *survey) tryImage(ctx context.Context, twill template) error {
	return s.eachNode(ctx, s.nodes, func(node string) (string, error) {
		pods, err := s.agents(ctx, node)
		tried := slices.ContainsFunc(pods, func(p pod) bool { return p.ready() && s.hasImage(p) })
		if err == nil && !tried {
			_, err = s.runOnce(ctx, twill.trial(s.config, !s.upgrading()), node)
		}
		if old := s.leaving[node]; err == nil && !tried && old != "" {
			_, err = s.runOnce(ctx, twill.trial(&subnet.Config{BackendType: old}, !s.upgrading()), node)
		}
		return "has the image", err
	})
}

func (c *cluster) hasImage(p pod) bool { return p.Metadata.Annotations[imageAnnotation] == c.Image }

func (s *survey) takeOver(ctx context.Context, twill template, access access) error {
	strategy, err := s.saveState(ctx)
	if err != nil {
		return err
	}
	if err := s.api.applyAll(ctx, access.rights); err != nil {
		return err
	}
	if err := s.setSpec(ctx, tree{"template": twill.tree, "updateStrategy": onDelete}); err != nil {
		return err
	}
	err = s.roll(ctx, func(node string) (string, error) {
		if err := s.blockClear(ctx, twill, node); err != nil {
			return "", err
		}
		return "twill is ready", s.replaceAgent(ctx, node, s.hasImage)
	})
	if err != nil {
		return err
	}
	// The policy comes last, so that it never applies to Flannel.
	if err := s.api.applyAll(ctx, access.admission); err != nil {
		return err
	}
	if err := s.setSpec(ctx, tree{"updateStrategy": strategy}); err != nil {
		return err
	}
	return s.annotateStrategy(ctx, nil)
}

// printEnforcement prints the command that ends audit mode, for whatever is in it.
func (c *cluster) printEnforcement(twill template) {
	var settings []string
	for _, name := range []string{filterVariable, policyVariable} {
		if twill.agent().find("env", "name", name).text("value") == "audit" {
			settings = append(settings, name+"=enforce")
		}
	}
	if settings != nil {
		c.printLine("twill is in audit mode: it counts what it would drop, and lets it pass. Once")
		c.printLine("`twill status` and `twill policy status` count nothing that you need, enforce with:")
		c.printLine("  %s", c.setEnv(twill, settings...))
	}
}

// setEnv returns the command that changes the agent's variables.
func (c *cluster) setEnv(twill template, settings ...string) string {
	return fmt.Sprintf("kubectl -n %s set env daemonset/%s -c %s %s", c.namespace, c.name, twill.agent().name(), strings.Join(settings, " "))
}
