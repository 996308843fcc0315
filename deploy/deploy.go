// Package deploy holds what installs twill: the Helm chart, the manifest that is
// generated from it, and a systemd unit.
package deploy

import (
	"bufio"
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"io"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// Manifest is kube-flannel.yml.
//
//go:embed kube-flannel.yml
var Manifest []byte

// Objects returns the objects of a manifest, in the order to apply them.
func Objects(manifest []byte) ([]*unstructured.Unstructured, error) {
	var objects []*unstructured.Unstructured
	documents := yaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(manifest)))
	for {
		document, err := documents.Read()
		if errors.Is(err, io.EOF) {
			return objects, nil
		}
		object := new(unstructured.Unstructured)
		if err == nil {
			err = yaml.Unmarshal(document, &object.Object)
		}
		if err != nil {
			return nil, fmt.Errorf("object %d of the manifest: %w", len(objects)+1, err)
		}
		if object.Object != nil { // nil is a document of comments alone
			objects = append(objects, object)
		}
	}
}
