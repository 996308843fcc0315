// Mirror follows Nodes with internal/kubeapi, for BenchmarkWatchClients.
package main

import (
	"context"
	"log"
	"os"
	"reflect"

	"twill/internal/kubeapi"
)

type node struct {
	podCIDR     string
	annotations map[string]string
}

func main() {
	config, err := kubeapi.LoadConfig("", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	config.DisableCompression = true
	client, err := kubeapi.New(config)
	if err != nil {
		log.Fatal(err)
	}
	kubeapi.Mirror[node]{
		Collection: kubeapi.Collection{Path: "/api/v1/nodes"},
		Decode: func(object kubeapi.Object) *node {
			kept := &node{podCIDR: object.Spec().Text(1), annotations: map[string]string{}}
			for key, value := range object.Annotations() {
				kept.annotations[string(key)] = string(value)
			}
			return kept
		},
		Equal:  func(a, b *node) bool { return reflect.DeepEqual(a, b) },
		Notify: func(update kubeapi.Update[node]) { log.Println("listed", len(update.Changed)) },
	}.Run(context.Background(), client)
}
