package etcd

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"twill/subnet"
)

// subnets holds a node's subnet in each family.
type subnets = [2]netip.Prefix

// A record is one key under <prefix>/subnets/. It never changes.
type record struct {
	lease subnet.Lease
	// expiry is the etcd lease that the key ends with. A reservation has none.
	expiry            clientv3.LeaseID
	created, modified int64
	// unclaimed says that it is a reservation as an operator wrote it, with no
	// agent behind it yet.
	unclaimed bool
}

func (r *record) reserved() bool { return r.expiry == clientv3.NoLease }

// noIPv4 is what Flannel puts in a name that has no IPv4 subnet.
var noIPv4 = netip.PrefixFrom(netip.IPv4Unspecified(), 0)

// formatName returns a name such as 10.244.1.0-24, or 10.244.1.0-24&fd00:0:0:1::-64.
func formatName(held subnets) string {
	name := noIPv4.String()
	if held[subnet.IPv4].IsValid() {
		name = held[subnet.IPv4].String()
	}
	if held[subnet.IPv6].IsValid() {
		name += "&" + held[subnet.IPv6].String()
	}
	return strings.ReplaceAll(name, "/", "-")
}

func parseName(name string) (held subnets, ok bool) {
	for part := range strings.SplitSeq(name, "&") {
		prefix, err := netip.ParsePrefix(strings.Replace(part, "-", "/", 1))
		if err != nil || prefix != prefix.Masked() || held[subnet.FamilyOf(prefix.Addr())].IsValid() {
			return subnets{}, false
		}
		if prefix != noIPv4 {
			held[subnet.FamilyOf(prefix.Addr())] = prefix
		}
	}
	return held, held != subnets{}
}

// attributes is a record's value, in Flannel's format.
type attributes struct {
	PublicIP      netip.Addr
	PublicIPv6    *netip.Addr
	BackendType   string          `json:",omitempty"`
	BackendData   json.RawMessage `json:",omitempty"`
	BackendV6Data json.RawMessage `json:",omitempty"`
	// BackendOffers is twill's own, and Flannel ignores it.
	BackendOffers json.RawMessage `json:",omitempty"`
}

func formatValue(claim subnet.Claim) ([]byte, error) {
	v4, v6 := claim.Endpoints[subnet.IPv4], claim.Endpoints[subnet.IPv6]
	value := attributes{
		PublicIP: netip.IPv4Unspecified(), BackendType: claim.Backend,
		BackendData: json.RawMessage(v4.Data), BackendV6Data: json.RawMessage(v6.Data), BackendOffers: json.RawMessage(claim.Offers),
	}
	if v4.PublicIP.IsValid() {
		value.PublicIP = v4.PublicIP
	}
	if v6.PublicIP.IsValid() {
		value.PublicIPv6 = &v6.PublicIP
	}
	text, err := json.Marshal(value)
	if err != nil {
		return nil, fmt.Errorf("the data of the %s backend cannot go into a lease: %w", claim.Backend, err)
	}
	return text, nil
}

// parseLease reads a name and a value. A lease with a bad value still holds its subnets.
func parseLease(name string, text []byte) subnet.Lease {
	lease := subnet.Lease{Name: name}
	held, ok := parseName(name)
	if !ok {
		lease.Defect = "its key in etcd is not a subnet, written like 10.244.1.0-24; delete the key"
		return lease
	}
	var value attributes
	if err := json.Unmarshal(subnet.TrimByteOrderMark(text), &value); err != nil {
		value, lease.Defect = attributes{}, fmt.Sprintf("its value in etcd is not a lease (%.200v); correct or delete the key", err)
	}
	lease.Backend, lease.Offers = value.BackendType, string(value.BackendOffers)
	addrs := [2]*netip.Addr{&value.PublicIP, value.PublicIPv6}
	for family, data := range [2]json.RawMessage{value.BackendData, value.BackendV6Data} {
		lease.Endpoints[family] = subnet.Endpoint{Subnet: held[family], Data: string(data)}
		if addr := addrs[family]; addr != nil && !addr.IsUnspecified() {
			lease.Endpoints[family].PublicIP = addr.Unmap().WithZone("")
		}
	}
	return lease
}

func parseRecord(name string, kv *mvccpb.KeyValue) *record {
	r := &record{lease: parseLease(name, kv.Value), expiry: clientv3.LeaseID(kv.Lease), created: kv.CreateRevision, modified: kv.ModRevision}
	// etcd keeps no times, but its revisions give the same order.
	r.lease.Age = time.Unix(kv.CreateRevision, 0).UTC()
	// Flannel's udp and alloc backends name no type either, but leave this mark.
	r.unclaimed = r.reserved() && r.lease.Defect == "" && r.lease.Backend == "" && !bytes.Contains(kv.Value, []byte(`"PublicIPv6":null`))
	return r
}

// sameHost reports whether two leases have one address: the IPv4 one if both
// have it, as in Flannel, and else the IPv6 one.
func sameHost(a, b [2]subnet.Endpoint) bool {
	for _, family := range subnet.Families {
		if a[family].PublicIP.IsValid() && b[family].PublicIP.IsValid() {
			return a[family].PublicIP == b[family].PublicIP
		}
	}
	return false
}
