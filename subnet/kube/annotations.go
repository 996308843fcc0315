package kube

import (
	"cmp"
	"fmt"
	"net/netip"
	"regexp"
	"strings"

	"twill/subnet"
)

// DefaultAnnotationPrefix is Flannel's.
const DefaultAnnotationPrefix = "flannel.alpha.coreos.com"

// The names of the annotations, after the prefix.
const (
	managedKey = "kube-subnet-manager"
	backendKey = "backend-type"
	// offersKey is twill's own.
	offersKey = "backend-offers"
)

var familyKeys = [2]struct{ data, publicIP, overwrite, preferred string }{
	subnet.IPv4: {"backend-data", "public-ip", "public-ip-overwrite", "node-public-ip"},
	subnet.IPv6: {"backend-v6-data", "public-ipv6", "public-ipv6-overwrite", "node-public-ipv6"},
}

var validPrefix = regexp.MustCompile(`^([a-z0-9-]+\.)+[a-z0-9-]+/([a-z0-9_-]+-)?$`)

// AnnotationPrefix returns what stands before each annotation's name, given
// --kube-annotation-prefix: example.com gives example.com/, and example.com/net
// gives example.com/net-.
func AnnotationPrefix(flag string) (string, error) {
	prefix := flag
	if !strings.Contains(prefix, "/") {
		prefix += "/"
	} else if !strings.HasSuffix(prefix, "/") && !strings.HasSuffix(prefix, "-") {
		prefix += "-"
	}
	if !validPrefix.MatchString(prefix) {
		return "", fmt.Errorf("--kube-annotation-prefix: %q is not a prefix; give a domain in lower case, such as example.com or example.com/net", flag)
	}
	return prefix, nil
}

// annotations holds a Node's annotations under the prefix, without it.
type annotations map[string]string

// address reads an annotation that holds an address, and may be absent.
func (a annotations) address(key string) (netip.Addr, error) {
	text := strings.TrimSpace(a[key])
	if text == "" {
		return netip.Addr{}, nil
	}
	addr, err := netip.ParseAddr(text)
	if err != nil || addr.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("the annotation %s is %.60q, which is not an IP address; correct or remove it", key, text)
	}
	// Flannel writes 0.0.0.0 on a node without IPv4.
	if addr.IsUnspecified() {
		return netip.Addr{}, nil
	}
	return addr.Unmap(), nil
}

// setting reads an address that an operator chose for one family.
func (a annotations) setting(key string, family subnet.Family) (netip.Addr, error) {
	addr, err := a.address(key)
	if addr.IsValid() && subnet.FamilyOf(addr) != family {
		return netip.Addr{}, fmt.Errorf("the annotation %s is %s, which is not an %s address; correct or remove it", key, addr, family)
	}
	return addr, err
}

// edits returns the annotations that must change for a to hold the claim. An
// empty one must go.
func (a annotations) edits(claim subnet.Claim) (annotations, error) {
	want := annotations{managedKey: "true", backendKey: claim.Backend, offersKey: claim.Offers}
	for family, keys := range familyKeys {
		endpoint := claim.Endpoints[family]
		want[keys.data], want[keys.publicIP] = endpoint.Data, ""
		if !endpoint.PublicIP.IsValid() {
			continue
		}
		want[keys.data] = cmp.Or(endpoint.Data, "null") // Flannel's word for no data.
		overwrite, err := a.setting(keys.overwrite, subnet.Family(family))
		if err != nil {
			return nil, err
		}
		if overwrite.IsValid() {
			endpoint.PublicIP = overwrite
		}
		want[keys.publicIP] = endpoint.PublicIP.String()
	}
	for key, value := range want {
		if a[key] == value {
			delete(want, key)
		}
	}
	return want, nil
}
