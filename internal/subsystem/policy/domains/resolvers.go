package domains

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"unicode"

	"twill/internal/kubeapi"
	"twill/internal/kubewatch"
)

// A service is the addresses of the cluster's DNS Service.
type service struct{ addresses []netip.Addr }

var serviceKind = &kubewatch.Kind[service]{Path: "/api/v1/namespaces/kube-system/services", FieldSelector: "metadata.name=kube-dns", Decode: decodeService}

func decodeService(object kubeapi.Object) *service {
	const specClusterIPs = 18
	decoded := &service{}
	for text := range object.Spec().All(specClusterIPs) {
		if addr, err := netip.ParseAddr(string(text)); err == nil {
			decoded.addresses = append(decoded.addresses, addr)
		}
	}
	return decoded
}

// An addressList is the value of --cluster-dns.
type addressList []netip.Addr

func (l *addressList) Set(text string) error {
	for _, field := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		addr, err := netip.ParseAddr(field)
		if err != nil || addr.Zone() != "" {
			return fmt.Errorf("%q is not an IP address; give those in the pods' resolv.conf, with no port", field)
		}
		*l = append(*l, addr.Unmap())
	}
	return nil
}

func (l *addressList) String() string {
	texts := make([]string, len(*l))
	for i, addr := range *l {
		texts[i] = addr.String()
	}
	return strings.Join(texts, ",")
}

func (*addressList) Type() string { return "addresses" }

// A resolverWatch finds the cluster's resolvers.
type resolverWatch struct {
	// configured, if not empty, is all of them.
	configured   addressList
	subscription *kubewatch.Subscription[service]
	service      *service
}

var errNoService = errors.New("the cluster has no Service kube-system/kube-dns, so rules with domainNames may match nothing; give the pods' resolvers with --cluster-dns")

// setOpen starts or ends the watch on the Service.
func (w *resolverWatch) setOpen(open bool, hub *kubewatch.Hub, wake func()) {
	switch {
	case open && w.subscription == nil && len(w.configured) == 0:
		w.subscription = serviceKind.Subscribe(hub, wake)
	case !open && w.subscription != nil:
		w.subscription.Close()
		w.subscription, w.service = nil, nil
	}
}

// current returns the resolvers, or nil if they are not known yet, and what may be wrong with them.
func (w *resolverWatch) current() (resolvers []resolver, problem error) {
	addresses := w.configured
	if w.subscription != nil {
		update := w.subscription.Take()
		for _, changed := range update.Changed {
			w.service = changed
		}
		if problem = update.Stale; !update.Listed {
			return nil, problem
		}
		if resolvers = []resolver{{nodeLocalAddress, true}}; w.service == nil {
			return resolvers, errNoService
		}
		addresses = w.service.addresses
	}
	for _, addr := range addresses {
		resolvers = append(resolvers, resolver{addr: addr})
	}
	return resolvers, problem
}
