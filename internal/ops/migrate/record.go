package migrate

import (
	"context"
	"encoding/json"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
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

// saveFlannel saves what is about to be replaced. A strategy of OnDelete may be
// that of an earlier run, so then the saved one stands.
func (s *survey) saveFlannel(ctx context.Context) error {
	strategy := s.daemonSet.at("spec", "updateStrategy")
	if s.record != nil && strategy.text("type") == onDelete.text("type") {
		strategy = s.record.Strategy
	}
	s.record = &record{Version: recordVersion, Image: s.Image, Template: s.flannel.tree, Strategy: strategy}
	return s.saveRecord(ctx)
}
