package migrate

import (
	"context"
	"path"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// pullSecrets returns PullSecrets as a pod names them.
func (c *cluster) pullSecrets() (references []tree) {
	for _, secret := range c.PullSecrets {
		references = append(references, tree{"name": path.Base(secret)})
	}
	return references
}

// checkPullSecrets finds each secret, and returns copies of those in other namespaces.
func (s *survey) checkPullSecrets(ctx context.Context) (copies []tree, err error) {
	for _, given := range s.PullSecrets {
		namespace, name := path.Dir(given), path.Base(given)
		if namespace == "." {
			namespace = s.namespace
		}
		object := tree{"apiVersion": "v1", "kind": "Secret", "metadata": tree{"namespace": namespace, "name": name}}
		secret, err := get[tree](ctx, s.api, pathOf(object))
		switch {
		case apierrors.IsNotFound(err):
			s.refuse("there is no %s; create it, or name one of another namespace as NAMESPACE/NAME", describe(object))
		case err != nil:
			return nil, err
		case namespace != s.namespace:
			object.at("metadata")["namespace"], object["type"], object["data"] = s.namespace, secret["type"], secret["data"]
			copies = append(copies, object)
		}
	}
	return copies, nil
}
