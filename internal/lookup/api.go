package lookup

import (
	"context"
	"net/netip"
	"net/url"

	"k8s.io/apimachinery/pkg/util/intstr"

	"twill/internal/kubeapi"
)

// list visits a collection a page at a time, until visit returns false.
func list[T any](ctx context.Context, api *kubeapi.Client, path string, query url.Values, visit func(*T) bool) error {
	for query.Set("limit", "200"); ; {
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

type metadata struct{ Namespace, Name string }

func (m metadata) name() string { return m.Namespace + "/" + m.Name }

type pod struct {
	Metadata metadata
	Spec     struct {
		NodeName    string
		HostNetwork bool
		Containers  []struct {
			Ports []struct {
				Protocol, HostIP        string
				HostPort, ContainerPort uint16
			}
		}
	}
	Status struct {
		Phase  string
		PodIPs []struct{ IP netip.Addr }
	}
}

type service struct {
	Metadata metadata
	Spec     struct {
		ClusterIPs, ExternalIPs, LoadBalancerSourceRanges          []string
		ExternalName, InternalTrafficPolicy, ExternalTrafficPolicy string
		Ports                                                      []servicePort
	}
	Status struct {
		LoadBalancer struct{ Ingress []loadBalancer }
	}
}

type loadBalancer struct{ IP, IPMode string }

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
