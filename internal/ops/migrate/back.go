package migrate

import (
	"context"
	"errors"
	"fmt"
)

// Back returns to Flannel, one node at a time. On each, Flannel starts beside
// twill's rules, and only then are those removed, so nothing has a gap.
func Back(ctx context.Context, options Options) error {
	c, err := open(ctx, options)
	if err != nil {
		return err
	}
	if c.record == nil && c.template().runsTwill() {
		return errors.New("twill was not installed by `twill migrate`, so Flannel's DaemonSet is not saved; " +
			"put it back with `helm rollback` or `kubectl replace`, and then run this with --image to clean the nodes")
	}
	if c.Image = c.image(); c.Image == "" {
		return fmt.Errorf("%s already runs Flannel; to remove what twill may have left on the nodes, name its image with --image", describe(c.daemonSet))
	}
	s, err := c.survey(ctx, c.flannelTemplate())
	if err != nil {
		return err
	}
	s.checkFlannelCanRun()
	s.noteGap()
	access, twill := c.access(c.template().account(), s.annotationPrefix), s.twillTemplate()
	cleaner, err := c.uninstaller(twill, "--to-flannel", "--notes-file="+terminationLog)
	if err != nil {
		return err
	}

	s.printFacts(twill, s.flannel)
	c.printLine("plan:")
	c.printLine("  delete %s", describeAll(access.admission))
	c.printLine("  put Flannel's template back in the DaemonSet")
	c.printLine("  on each node in turn, replace the agent, wait until it is ready, and remove twill's rules and programs")
	c.printLine("  delete %s, %s", describeAll(access.rights), describe(c.configMap(recordName)))
	if !s.flannel.hasContainer(netpolContainer) && !s.flannel.hasContainer(calicoContainer) {
		s.note("Flannel does not enforce NetworkPolicies")
	}
	if err := s.report(); err != nil || c.DryRun {
		return err
	}
	if err := s.goBack(ctx, cleaner, access); err != nil {
		return fmt.Errorf("%w. Run this again to carry on, with another --image if the nodes cannot pull twill's", err)
	}
	c.printLine("Every node runs Flannel.")
	return nil
}

func (s *survey) goBack(ctx context.Context, cleaner tree, access access) error {
	if err := s.saveFlannel(ctx); err != nil {
		return err
	}
	if err := s.api.removeAll(ctx, access.admission); err != nil {
		return err
	}
	if err := s.setSpec(ctx, tree{"template": s.flannel.tree, "updateStrategy": onDelete}); err != nil {
		return err
	}
	err := s.roll(ctx, func(node string) (string, error) {
		if err := s.replaceAgent(ctx, node, func(p pod) bool { return !template{tree{"spec": p.Spec}}.runsTwill() }); err != nil {
			return "", err
		}
		notes, err := s.runOnce(ctx, cleaner, node)
		if notes != "" {
			notes = "\n" + notes
		}
		return "Flannel is ready, and twill's rules are gone" + notes, err
	})
	if err != nil {
		return err
	}
	if err := s.setSpec(ctx, tree{"updateStrategy": s.record.Strategy}); err != nil {
		return err
	}
	return s.api.removeAll(ctx, append([]tree{s.configMap(recordName)}, access.rights...))
}
