// Package cni is the protocol that the plugins in its subfolders share: it
// turns a runtime's invocation into a Call, and a plugin's answer into the
// runtime's format.
package cni

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/types/create"

	"twill/internal/cnistate"
)

// A Plugin carries out the commands of the CNI specification.
type Plugin interface {
	// Add leaves nothing behind when it fails.
	Add(*Call) (*current.Result, error)
	// Del succeeds whatever part of Add was done, or has been undone.
	Del(*Call) error
	Check(*Call) error
	GC(*Call) error
	Status(*Call) error
}

// A Validator is a Plugin that can judge a configuration before there is a pod.
type Validator interface {
	// Validate returns the error that the configuration would cause in every ADD.
	// It changes nothing, and needs nothing of the node.
	Validate(*Call) error
}

// Stateless supplies GC and Status to a plugin that keeps nothing on the node.
type Stateless struct{}

// GC implements Plugin.
func (Stateless) GC(*Call) error { return nil }

// Status implements Plugin.
func (Stateless) Status(*Call) error { return nil }

// The commands.
const (
	Add    = "ADD"
	Del    = "DEL"
	Check  = "CHECK"
	GC     = "GC"
	Status = "STATUS"
)

// A Call is one invocation of a plugin.
type Call struct {
	Command string
	// ID holds only the network for GC and STATUS. Its parts are known to be
	// safe as file names.
	cnistate.ID
	Netns string
	// Args is CNI_ARGS.
	Args    map[string]string
	Config  []byte
	Version string
	// Previous is the result of the chain so far, or nil.
	Previous *current.Result
	// Valid lists the attachments that GC must keep.
	Valid []types.GCAttachment
	// OnReclaim, if set, hears of attachments whose addresses are about to be
	// taken back because their pods are gone.
	OnReclaim func([]cnistate.ID) error
}

// envelope is the part of the configuration that every plugin has.
type envelope struct {
	CNIVersion string               `json:"cniVersion"`
	Name       string               `json:"name"`
	PrevResult json.RawMessage      `json:"prevResult"`
	Valid      []types.GCAttachment `json:"cni.dev/valid-attachments"`
	// ValidDraft is Valid as the first runtimes to send GC spelt it.
	ValidDraft []types.GCAttachment `json:"cni.dev/attachments"`
}

func (c *Call) readEnvelope() error {
	var e envelope
	if err := json.Unmarshal(c.Config, &e); err != nil {
		return decodingError("", err)
	}
	c.Network, c.Version, c.Valid = e.Name, e.CNIVersion, slices.Concat(e.Valid, e.ValidDraft)
	if c.Version == "" {
		c.Warn(`the configuration has no "cniVersion" (a key named "version" does not count), so results take the 0.1.0 format; set "cniVersion": "1.0.0"`)
	}
	if len(e.PrevResult) == 0 || string(e.PrevResult) == "null" {
		return nil
	}
	var err error
	if c.Previous, err = parseResult(e.PrevResult, c.Version); err == nil {
		return nil
	}
	// DEL needs no result, and must not fail on one that a crash damaged.
	if c.Previous = nil; c.Command == Del {
		return nil
	}
	return decodingError("prevResult", err)
}

// parseResult reads a result. One that names no version is in the configuration's.
func parseResult(text []byte, configVersion string) (*current.Result, error) {
	var fields Object
	if err := json.Unmarshal(text, &fields); err != nil {
		return nil, err
	}
	if fields == nil {
		return nil, fmt.Errorf("want a result, not %s", text)
	}
	version := cmp.Or(fields.Text("cniVersion"), configVersion, "0.1.0")
	Set(fields, "cniVersion", version)
	result, err := create.Create(version, fields.Bytes())
	if err != nil {
		return nil, err
	}
	converted, err := current.NewResultFromResult(result)
	if err == nil && (slices.Contains(converted.Interfaces, nil) || slices.Contains(converted.IPs, nil) || slices.Contains(converted.Routes, nil)) {
		err = errors.New("a list holds a null")
	}
	return converted, err
}

func parseArgs(text string) map[string]string {
	args := map[string]string{}
	for pair := range strings.SplitSeq(text, ";") {
		key, value, _ := strings.Cut(pair, "=")
		args[key] = value
	}
	return args
}

// For returns the call that deletes another attachment, whose namespace is not known.
func (c *Call) For(id cnistate.ID) *Call {
	return &Call{Command: Del, ID: id, Config: c.Config, Version: c.Version}
}

// Stale reports whether GC is to remove an attachment. If only its container is
// known, any valid interface of that container keeps it.
func (c *Call) Stale(id cnistate.ID) bool {
	for _, valid := range c.Valid {
		if valid.ContainerID == id.Container && (id.IfName == "" || valid.IfName == id.IfName) {
			return false
		}
	}
	return id.Network == c.Network
}

// RequirePrevious fails unless an earlier plugin gave a result.
func (c *Call) RequirePrevious() error {
	if c.Previous == nil {
		return Invalid("prevResult", "missing; list this plugin after the one that makes the interface")
	}
	return nil
}

// Extend returns the previous result, if any, followed by a plugin's own.
func (c *Call) Extend(own *current.Result) *current.Result {
	all := c.Previous
	if all == nil {
		return own
	}
	for _, address := range own.IPs {
		if address.Interface != nil {
			address.Interface = current.Int(*address.Interface + len(all.Interfaces))
		}
	}
	all.Interfaces = append(all.Interfaces, own.Interfaces...)
	all.IPs = append(all.IPs, own.IPs...)
	all.Routes = append(all.Routes, own.Routes...)
	if !own.DNS.IsEmpty() {
		all.DNS = own.DNS
	}
	return all
}

// PodInterface finds the pod's interface in a result, with its addresses. An
// address that names no interface, as in the oldest formats, counts as the pod's.
func (c *Call) PodInterface(result *current.Result) (found *current.Interface, addresses []*current.IPConfig) {
	index := -1
	for i, candidate := range result.Interfaces {
		if candidate.Name == c.IfName && candidate.Sandbox != "" {
			found, index = candidate, i
		}
	}
	for _, address := range result.IPs {
		if address.Interface == nil || *address.Interface == index || *address.Interface < 0 {
			addresses = append(addresses, address)
		}
	}
	return found, addresses
}

// HostVethIn returns the node's end of the pod's interface, which the plugins that
// make one list just before the pod's. It is empty if there is none.
func (c *Call) HostVethIn(result *current.Result) string {
	inner, _ := c.PodInterface(result)
	for i := 1; inner != nil && i < len(result.Interfaces); i++ {
		if outer := result.Interfaces[i-1]; result.Interfaces[i] == inner && outer.Sandbox == "" && strings.HasPrefix(outer.Name, "veth") {
			return outer.Name
		}
	}
	return ""
}

// RequireRoomFor fails if the version's result could not hold all the addresses.
func (c *Call) RequireRoomFor(addresses []netip.Addr) error {
	version := cmp.Or(c.Version, "0.1.0")
	if version != "0.1.0" && version != "0.2.0" {
		return nil
	}
	seen := map[bool]bool{}
	for _, addr := range addresses {
		if seen[addr.Is4()] {
			return Invalid("cniVersion", "a result of %s holds one address of each family, and ipam gives more; use 0.3.0 or later", version)
		}
		seen[addr.Is4()] = true
	}
	return nil
}

// ParseMAC reads the last choice that is not empty, since each source of a
// requested MAC overrules the one before. It returns nil if all are empty.
func ParseMAC(choices ...string) (net.HardwareAddr, error) {
	var text string
	for _, choice := range choices {
		text = cmp.Or(choice, text)
	}
	if text == "" {
		return nil, nil
	}
	mac, err := net.ParseMAC(text)
	if err != nil || len(mac) != 6 || mac[0]&1 != 0 {
		return nil, Invalid("mac", "%q is not a unicast Ethernet address, such as 02:00:00:00:00:01", text)
	}
	return mac, nil
}
