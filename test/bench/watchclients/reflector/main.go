// Reflector follows Nodes with client-go at its leanest, for
// BenchmarkWatchClients: protobuf, a streaming list, a transform, and no clientset.
package main

import (
	"context"
	"errors"
	"log"
	"os"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/clientcmd"
)

// A node is far smaller than an emptied corev1.Node.
type node struct {
	metav1.ObjectMeta
	podCIDR string
}

func transform(object any) (any, error) {
	full, ok := object.(*corev1.Node)
	if !ok {
		return object, nil
	}
	return &node{metav1.ObjectMeta{Name: full.Name, Annotations: full.Annotations}, full.Spec.PodCIDR}, nil
}

// store has the reflector transform each Node of a streaming list as it arrives.
type store struct{ cache.Store }

func (store) Transformer() cache.TransformFunc { return transform }

func (s store) Replace(nodes []any, version string) error {
	defer log.Println("listed", len(nodes))
	return s.Store.Replace(nodes, version)
}

func main() {
	scheme := runtime.NewScheme()
	config, err := clientcmd.BuildConfigFromFlags("", os.Args[1])
	if err := errors.Join(err, corev1.AddToScheme(scheme)); err != nil {
		log.Fatal(err)
	}
	config.APIPath, config.GroupVersion, config.DisableCompression = "/api", &corev1.SchemeGroupVersion, true
	config.ContentType, config.NegotiatedSerializer = runtime.ContentTypeProtobuf, serializer.NewCodecFactory(scheme).WithoutConversion()
	client, err := rest.RESTClientFor(config)
	if err != nil {
		log.Fatal(err)
	}
	source := cache.NewListWatchFromClient(client, "nodes", "", fields.Everything())
	list := source.ListWithContextFunc
	source.ListWithContextFunc = func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		log.Println("not streamed")
		return list(ctx, options)
	}
	nodes := store{cache.NewStore(cache.MetaNamespaceKeyFunc, cache.WithTransformer(transform))}
	cache.NewReflector(source, &corev1.Node{}, nodes, 0).RunWithContext(context.Background())
}
