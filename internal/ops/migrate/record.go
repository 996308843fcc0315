package migrate

import (
	"context"
	"encoding/json"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
)

// A record is what a takeover replaced. It is kept in a ConfigMap.
type record struct {
	Version  int    `json:"version"`
	Image    string `json:"image"`
	Template tree   `json:"template"`
	Strategy tree   `json:"updateStrategy"`
}

const (
	recordName    = "twill-migration"
	recordKey     = "flannel.json"
	recordVersion = 1
)

func (c *cluster) loadRecord(ctx context.Context) error {
	saved, err := get[tree](ctx, c.api, pathOf(c.configMap(recordName)))
	if apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return err
	}
	err = json.Unmarshal([]byte(saved.at("data").text(recordKey)), &c.record)
	if err != nil || c.record == nil || c.record.Version != recordVersion || (template{c.record.Template}).agent() == nil {
		return fmt.Errorf("%s is damaged, or from a newer twill; use that twill, or delete it", describe(saved))
	}
	return nil
}

func (c *cluster) saveRecord(ctx context.Context) error {
	text, err := json.Marshal(c.record)
	if err != nil {
		return err
	}
	object := c.configMap(recordName)
	object["data"] = tree{recordKey: string(text)}
	return c.api.apply(ctx, object)
}

// flannelTemplate returns Flannel's template, which twill's may have replaced.
func (c *cluster) flannelTemplate() template {
	if c.record != nil && c.template().runsTwill() {
		return template{c.record.Template}
	}
	return c.template()
}

// held reports whether the DaemonSet's strategy is that of a roll.
func (c *cluster) held() bool {
	return c.daemonSet.at("spec", "updateStrategy").text("type") == onDelete.text("type")
}

// saveFlannel saves what is about to be replaced. A strategy of OnDelete may be
// that of an earlier run, so then the saved one stands.
func (s *survey) saveFlannel(ctx context.Context) error {
	strategy := s.daemonSet.at("spec", "updateStrategy")
	if s.record != nil && s.held() {
		strategy = s.record.Strategy
	}
	s.record = &record{Version: recordVersion, Image: s.Image, Template: s.flannel.tree, Strategy: strategy}
	if err := s.saveRecord(ctx); err != nil {
		return err
	}
	return s.annotateStrategy(ctx, nil) // An upgrade that stopped may have left it.
}

// strategyAnnotation holds the DaemonSet's update strategy during an upgrade.
const strategyAnnotation = "twill/update-strategy"

// saveState saves what a roll replaces, and returns the update strategy to restore after it.
func (s *survey) saveState(ctx context.Context) (strategy tree, err error) {
	if !s.upgrading() {
		err := s.saveFlannel(ctx)
		return s.record.Strategy, err
	}
	strategy = s.daemonSet.at("spec", "updateStrategy").clone()
	if saved := s.daemonSet.at("metadata", "annotations").text(strategyAnnotation); saved != "" && s.held() {
		if err := json.Unmarshal([]byte(saved), &strategy); err != nil {
			return nil, fmt.Errorf("the annotation %s of %s is damaged; remove it", strategyAnnotation, describe(s.daemonSet))
		}
	}
	return strategy, s.annotateStrategy(ctx, new(string(strategy.bytes())))
}

// annotateStrategy sets the annotation or, with nil, removes it.
func (s *survey) annotateStrategy(ctx context.Context, value *string) error {
	patch := tree{"metadata": tree{"annotations": tree{strategyAnnotation: value}}}
	return s.api.Patch(types.MergePatchType).AbsPath(pathOf(s.daemonSet)).Body(patch.bytes()).Do(ctx).Error()
}
