// Package flannel is the flannel plugin: it turns the agent's subnet.env into
// the configuration of a delegate, by default the bridge plugin in this process,
// and maps the pod's host ports.
package flannel

import (
	"cmp"
	"errors"
	"maps"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/cni"
	"twill/internal/cni/bridge"
	"twill/internal/cni/portmap"
	"twill/internal/cni/reference"
	"twill/internal/cni/rules"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/cnistate/statefile"
	"twill/internal/linux/kernel"
	"twill/subnet"
)

// Name is the plugin's type in a configuration.
const Name = "flannel"

// Plugin is the flannel plugin.
type Plugin struct{}

// delegation returns the plugin that a delegate's configuration names, and its call.
func delegation(call *cni.Call, delegate cni.Object, networks subnet.Networks) (cni.Plugin, *cni.Call) {
	inner := *call
	inner.Config = delegate.Bytes()
	if isBridge(delegate) {
		// A bridge of another name may be the operator's, and carry the node's own address.
		owned := cmp.Or(delegate.Text("bridge"), kernel.PodBridge) == kernel.PodBridge
		return bridge.Plugin{OwnsBridge: owned, PodNetworks: networks}, &inner
	}
	return cni.External(delegate.Text("type")), &inner
}

// Add implements cni.Plugin.
func (p Plugin) Add(call *cni.Call) (*current.Result, error) {
	c, err := readConfig(call)
	if err != nil {
		return nil, err
	}
	if err := c.validate(); err != nil {
		return nil, err
	}
	ports, err := portmap.Requested(call)
	if err != nil {
		return nil, err
	}
	env, err := c.readEnv(types.ErrTryAgainLater)
	if err != nil {
		return nil, err
	}
	delegate, err := c.render(call, env)
	if err != nil {
		return nil, err
	}
	s, err := placeFor(c.DataDir, call.ID)
	if err != nil {
		return nil, err
	}
	// A repeated ADD will fail, and must leave the live pod its file.
	fresh := s.delegate == nil
	toSave := forSaving(call, delegate, len(ports.Mappings) > 0)
	if fresh {
		if err := statefile.Write(s.path, toSave); err != nil {
			return nil, err
		}
	}

	plugin, inner := delegation(call, delegate, env.Networks)
	inner.Previous = nil
	inner.OnReclaim = func(ids []cnistate.ID) error { return forgetSaved(c.DataDir, ids) }
	result, err := plugin.Add(inner)
	if err != nil {
		if fresh {
			return nil, errors.Join(err, abandon(plugin, inner, s))
		}
		return nil, err
	}
	if !fresh {
		err = statefile.Write(s.path, toSave)
	}
	if err == nil {
		err = ports.Map(call, result)
	}
	if err != nil {
		return nil, errors.Join(err, p.Del(call))
	}
	return call.Extend(result), nil
}

// abandon cleans up after a delegate's ADD failed. Other programs leave that to a DEL.
func abandon(plugin cni.Plugin, call *cni.Call, s saved) error {
	if external, ok := plugin.(cni.External); ok {
		_ = external.Del(call) // It may well fail as ADD did; the runtime's own DEL tries again.
	}
	return statefile.Remove(s.path)
}

// forSaving returns the file that DEL will read. If a rollback has put Flannel's
// plugin in place by then, it will run whichever delegate the file names, and
// the reference bridge would leave twill's rules behind.
func forSaving(call *cni.Call, delegate cni.Object, hostPorts bool) []byte {
	file := maps.Clone(delegate)
	cni.Set(file, ifNameKey, call.IfName)
	isSet := func(key string) bool { return string(file[file.Key(key)]) == "true" }
	if isBridge(file) && (hostPorts || isSet("ipMasq") || isSet("macspoofchk")) {
		if _, err := cni.External(bridge.OwnName).Path(); err == nil {
			cni.Set(file, "type", bridge.OwnName)
		}
	}
	return file.Bytes()
}

// recall returns the delegate's configuration as ADD had it, or as near as can be known.
func (c *Config) recall(call *cni.Call, s saved) cni.Object {
	if s.delegate != nil {
		return s.delegate
	}
	if env, err := c.readEnv(types.ErrTryAgainLater); err == nil {
		if delegate, err := c.render(call, env); err == nil {
			return delegate
		}
	}
	delegate, _ := c.baseDelegate(call)
	return delegate
}

// Del implements cni.Plugin.
func (Plugin) Del(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	s, err := findSaved(c.DataDir, call.ID)
	if err != nil {
		return err
	}
	return c.del(call, s)
}

func (c *Config) del(call *cni.Call, s saved) error {
	// Under an earlier configuration, the reference portmap may have mapped the pod's ports.
	if s.foreign() || portmap.MappedElsewhere(call) {
		if err := reference.RemoveRules(call.ID); err != nil {
			return err
		}
	}
	delegate := c.recall(call, s)
	plugin, inner := delegation(call, delegate, nil)
	if isBridge(delegate) {
		if err := plugin.Del(inner); err != nil {
			return err
		}
		return statefile.Remove(s.path)
	}
	if err := rules.Remove(call.ID, rules.HostPorts); err != nil {
		return err
	}
	// With nothing saved the configuration is a guess, which the delegate may refuse for ever.
	if err := plugin.Del(inner); err != nil && s.delegate != nil {
		return err
	}
	return statefile.Remove(s.path)
}

// Check implements cni.Plugin.
func (Plugin) Check(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	s, err := findSaved(c.DataDir, call.ID)
	if err != nil {
		return err
	}
	if s.delegate == nil {
		return cni.Errorf(types.ErrUnknownContainer, "interface %s of container %s is not attached: %s is missing or damaged", call.IfName, call.Container, s.path)
	}
	previous, err := withNextHops(call)
	if err != nil {
		return err
	}
	cni.Set(s.delegate, "cniVersion", call.Version)
	cni.Set(s.delegate, "prevResult", previous)
	plugin, inner := delegation(call, s.delegate, nil)
	if err := plugin.Check(inner); err != nil {
		return err
	}
	// The ports of a pod from before twill are in the reference plugin's rules.
	ports, err := portmap.Requested(call)
	if err != nil || s.foreign() {
		return err
	}
	return ports.Check(call)
}

// withNextHops returns the previous result with each route's gateway spelt out.
// Older reference plugins take a route that names none for one that must have
// none, and CRI-O ends a pod that fails CHECK.
func withNextHops(call *cni.Call) (types.Result, error) {
	result := *call.Previous
	_, addresses := call.PodInterface(&result)
	result.Routes = nil
	for _, route := range call.Previous.Routes {
		route = route.Copy()
		route.GW = sandbox.NextHop(route, addresses)
		result.Routes = append(result.Routes, route)
	}
	return result.GetAsVersion(call.Version)
}

// GC implements cni.Plugin.
func (Plugin) GC(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	all, err := listSaved(c.DataDir)
	errs := []error{err, statefile.Sweep(c.DataDir)}
	var unowned []saved
	for _, s := range all {
		id := s.owner()
		if s.delegate == nil {
			id.Network = call.Network
		}
		switch {
		case !call.Stale(id):
		case id.IfName != "":
			errs = append(errs, c.del(call.For(id), s))
		default:
			unowned = append(unowned, s)
		}
	}
	// Files that name no interface are no use to DEL; the delegate's GC frees their addresses.
	delegate := c.recall(call, saved{})
	cni.Set(delegate, "cni.dev/valid-attachments", call.Valid)
	plugin, inner := delegation(call, delegate, nil)
	if err := errors.Join(append(errs, portmap.Plugin{}.GC(call), plugin.GC(inner))...); err != nil {
		return err
	}
	for _, s := range unowned {
		if err := statefile.Remove(s.path); err != nil {
			return err
		}
	}
	return nil
}

// Status implements cni.Plugin.
func (Plugin) Status(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	env, err := c.readEnv(types.ErrPluginNotAvailable)
	if err != nil {
		return err
	}
	delegate, err := c.render(call, env)
	if err != nil {
		return err
	}
	plugin, inner := delegation(call, delegate, nil)
	return plugin.Status(inner)
}
