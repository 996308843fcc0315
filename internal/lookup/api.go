package lookup

import (
	"context"
	"net/netip"
	"net/url"

	"k8s.io/apimachinery/pkg/util/intstr"

	"twill/internal/kubeapi"
)

// list visits a collection a page at a time, until visit returns false.
func list[T any](ctx context.Context, api *kubeapi.Client, path, selector string, visit func(*T) bool) error {
	for query := (url.Values{"limit": {"200"}, "labelSelector": {selector}}); ; {
		page, err := kubeapi.GetJSON[struct {
			Metadata struct{ Continue string }
			Items    []*T
		}](ctx, api, path, query)
		if err != nil {
			return err
		}
		for _, item := range page.Items {
			if !visit(item) {
				return nil
			}
		}
		if query.Set("continue", page.Metadata.Continue); page.Metadata.Continue == "" {
			return nil
		}
	}
}

// These have only the fields that are read, which keeps Kubernetes' own types out of the agent.

type pod struct {
	Spec   struct{ NodeName string }
	Status struct {
		Phase  string
		PodIPs []struct{ IP netip.Addr }
	}
}

type service struct {
	Metadata struct{ Namespace, Name string }
	Spec     struct {
		ClusterIPs, ExternalIPs             []string
		ExternalName, InternalTrafficPolicy string
		Ports                               []servicePort
	}
	Status struct {
		LoadBalancer struct{ Ingress []struct{ IP string } }
	}
}

type servicePort struct {
	Name, Protocol string
	Port, NodePort uint16
	TargetPort     intstr.IntOrString
}

type endpointSlice struct {
	Ports []struct {
		Name string
		Port uint16
	}
	Endpoints []struct {
		Addresses  []string
		NodeName   string
		TargetRef  struct{ Kind, Namespace, Name string }
		Conditions struct{ Ready, Serving, Terminating *bool }
	}
}
