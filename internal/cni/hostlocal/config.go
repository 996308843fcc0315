package hostlocal

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"twill/internal/cni"
	"twill/internal/cnistate"
	"twill/subnet"
)

// Config is the "ipam" object.
type Config struct {
	// Range is the flat form of a single range.
	Range
	Ranges     []RangeSet     `json:"ranges"`
	Routes     []*types.Route `json:"routes"`
	DataDir    string         `json:"dataDir"`
	ResolvConf string         `json:"resolvConf"`
}

// surroundings is what host-local reads of the main plugin's configuration.
type surroundings struct {
	IPAM          json.RawMessage `json:"ipam"`
	RuntimeConfig struct {
		IPRanges []RangeSet `json:"ipRanges"`
		IPs      []string   `json:"ips"`
	} `json:"runtimeConfig"`
	Args struct {
		CNI struct {
			IPs []string `json:"ips"`
		} `json:"cni"`
	} `json:"args"`
}

// A request is all that an ADD asks for.
type request struct {
	Config
	// sets is every range set, in the order that numbers last_reserved_ip.
	sets []RangeSet
	// wanted holds, for each set, the address asked for, if any.
	wanted []netip.Addr
}

func readRequest(call *cni.Call) (*request, error) {
	outer, err := cni.DecodeSome[surroundings](call)
	if err != nil {
		return nil, err
	}
	if len(outer.IPAM) == 0 {
		return nil, cni.Invalid("ipam", "missing; host-local needs a subnet")
	}
	config, err := cni.DecodeAt[Config](call, "ipam", outer.IPAM)
	if err != nil {
		return nil, err
	}
	r := &request{Config: config, sets: outer.RuntimeConfig.IPRanges}
	if config.Subnet.IsValid() {
		r.sets = append(r.sets, RangeSet{config.Range})
	}
	if r.sets = append(r.sets, config.Ranges...); len(r.sets) == 0 {
		return nil, cni.Invalid("ipam", `has no addresses to give; set "subnet" or "ranges"`)
	}
	if err := completeAll(r.sets); err != nil {
		return nil, cni.Invalid("ipam", "%v", err)
	}
	var starts []netip.Addr
	for _, set := range r.sets {
		starts = append(starts, set[0].Start)
	}
	if err := call.RequireRoomFor(starts); err != nil {
		return nil, err
	}
	if slices.Contains(config.Routes, nil) {
		return nil, cni.Invalid("ipam.routes", "holds a null")
	}
	r.wanted = make([]netip.Addr, len(r.sets))
	for _, text := range slices.Concat(strings.Split(call.Args["IP"], ","), outer.Args.CNI.IPs, outer.RuntimeConfig.IPs) {
		if err := r.want(text); err != nil {
			return nil, cni.Invalid("requested address", "%v", err)
		}
	}
	return r, nil
}

// Validate implements cni.Validator.
func (Plugin) Validate(call *cni.Call) error {
	_, err := readRequest(call)
	return err
}

func (r *request) want(text string) error {
	if text == "" {
		return nil
	}
	bare, _, _ := strings.Cut(text, "/")
	addr, err := netip.ParseAddr(bare)
	if err != nil {
		return fmt.Errorf("%q is not an IP address", text)
	}
	addr = addr.Unmap()
	i := slices.IndexFunc(r.sets, func(set RangeSet) bool { return set.contains(addr) })
	switch {
	case i < 0:
		return fmt.Errorf("%s is in none of the ranges %s", addr, r.sets)
	case addr == r.sets[i][r.sets[i].index(addr)].Gateway:
		return fmt.Errorf("%s is the gateway", addr)
	case r.wanted[i].IsValid() && r.wanted[i] != addr:
		return fmt.Errorf("%s and %s are both in %s, which gives a pod one address", r.wanted[i], addr, r.sets[i])
	}
	r.wanted[i] = addr
	return nil
}

// storeOf finds a call's cnistate.AddressStore. It reads no other key, so that a pod can be
// deleted under a configuration that would refuse a new one.
func storeOf(call *cni.Call) (cnistate.AddressStore, error) {
	config, err := cni.DecodeSome[struct {
		IPAM struct {
			DataDir string `json:"dataDir"`
		} `json:"ipam"`
	}](call)
	return cnistate.NewAddressStore(config.IPAM.DataDir, call.Network), err
}

func readResolvConf(path string) (types.DNS, error) {
	var dns types.DNS
	if path == "" {
		return dns, nil
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return dns, fmt.Errorf("ipam.resolvConf: %w", err)
	}
	for line := range strings.Lines(string(subnet.TrimByteOrderMark(text))) {
		words := strings.Fields(line)
		if len(words) < 2 {
			continue
		}
		switch words[0] {
		case "nameserver":
			dns.Nameservers = append(dns.Nameservers, words[1])
		case "domain":
			dns.Domain = words[1]
		case "search":
			dns.Search = append(dns.Search, words[1:]...)
		case "options":
			dns.Options = append(dns.Options, words[1:]...)
		}
	}
	return dns, nil
}
