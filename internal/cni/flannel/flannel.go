// Package flannel is the flannel plugin: it turns the agent's subnet.env into
// the configuration of a delegate, by default the bridge plugin in this process,
// and then maps the pod's host ports and limits its bandwidth.
package flannel

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/atomicfile"
	"twill/internal/cni"
	"twill/internal/cni/bandwidth"
	"twill/internal/cni/bridge"
	"twill/internal/cni/portmap"
	"twill/internal/cni/reference"
	"twill/internal/cnistate"
	"twill/internal/linux/kernel"
	"twill/internal/podrules"
	"twill/subnet"
)

// Plugin is the flannel plugin.
type Plugin struct{}

// delegation returns the plugin that a delegate's configuration names, and its call.
func (c *Config) delegation(call *cni.Call, delegate cni.Object, networks subnet.Networks) (cni.Plugin, *cni.Call) {
	inner := *call
	inner.Config = delegate.Bytes()
	if isBridge(delegate) {
		// A bridge of another name may be the operator's, and carry the node's own address.
		owned := cmp.Or(delegate.Text("bridge"), kernel.PodBridge) == kernel.PodBridge
		return bridge.Plugin{Recorded: true, OwnsBridge: owned, AgentsMTU: c.Delegate.Key("mtu") == "", PodNetworks: networks}, &inner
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
	limits, err := bandwidth.Requested(call)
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
	s, err := cnistate.PlaceDelegate(c.DataDir, call.ID)
	if err != nil {
		return nil, err
	}
	// A repeated ADD will fail, and must leave the live pod its file.
	fresh := s.Config == nil
	toSave := forSaving(call, delegate, len(ports.Mappings) > 0 || limits.EgressRate != 0)
	if fresh {
		if err := s.Save(toSave); err != nil {
			return nil, err
		}
	}

	plugin, inner := c.delegation(call, delegate, env.Networks)
	inner.Previous = nil
	inner.OnReclaim = func(ids []cnistate.ID) error {
		errs := []error{cnistate.RemoveDelegates(c.DataDir, ids)}
		for _, id := range ids {
			errs = append(errs, bandwidth.Remove(id))
		}
		return errors.Join(errs...)
	}
	result, err := plugin.Add(inner)
	if err != nil {
		if fresh {
			return nil, errors.Join(err, undoAdd(plugin, inner, s))
		}
		return nil, err
	}
	if !fresh {
		err = s.Save(toSave)
	}
	if err == nil {
		err = ports.Map(call, result)
	}
	if err == nil {
		err = limits.Apply(call, result)
	}
	if err != nil {
		return nil, errors.Join(err, p.Del(call))
	}
	return call.Extend(result), nil
}

// undoAdd cleans up after a delegate's ADD failed. Other programs leave that to a DEL.
func undoAdd(plugin cni.Plugin, call *cni.Call, s cnistate.Delegate) error {
	if external, ok := plugin.(cni.External); ok {
		_ = external.Del(call) // It may well fail as ADD did; the runtime's own DEL tries again.
	}
	return s.Remove()
}

// forSaving returns the file that DEL will read. If a rollback has put Flannel's
// plugin in place by then, it will run whichever delegate the file names, and
// the reference bridge would leave behind twill's rules, and extras such as host ports.
func forSaving(call *cni.Call, delegate cni.Object, extras bool) cni.Object {
	file := maps.Clone(delegate)
	cni.Set(file, cnistate.IfNameKey, call.IfName)
	isSet := func(key string) bool { return string(file[file.Key(key)]) == "true" }
	if isBridge(file) && (extras || isSet("ipMasq") || isSet("macspoofchk")) {
		if _, err := cni.External(cnistate.PluginOwnBridge).Path(); err == nil {
			cni.Set(file, "type", cnistate.PluginOwnBridge)
		}
	}
	return file
}

// bestGuess returns the delegate's configuration as an ADD would have it now, or as near as can be known.
func (c *Config) bestGuess(call *cni.Call) cni.Object {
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
	s, err := cnistate.FindDelegate(c.DataDir, call.ID)
	if err != nil {
		return err
	}
	return c.del(call, s)
}

func (c *Config) del(call *cni.Call, s cnistate.Delegate) error {
	// Under an earlier configuration, the reference portmap may have mapped the pod's ports.
	if s.Foreign() || portmap.MappedElsewhere(call) {
		if err := reference.RemoveRules(call.ID); err != nil {
			return err
		}
	}
	// Or a chained plugin may have limited its bandwidth, of which the saved file says nothing.
	if err := bandwidth.RemoveRequested(call); err != nil {
		return err
	}
	if s.Config != nil {
		err := c.delDelegate(call, s.Config)
		// No later DEL would fare better with a file that is damaged, or names a plugin that is gone.
		if err != nil && !cni.IsConfigError(err) {
			return err
		}
		if base, _ := c.baseDelegate(call); err == nil && ipamOf(base) == ipamOf(s.Config) {
			return s.Remove()
		}
	}
	// The present configuration is a guess, which another program may refuse for ever.
	delegate := c.bestGuess(call)
	if err := c.delDelegate(call, delegate); err != nil && isBridge(delegate) && !cni.IsConfigError(err) {
		return err
	}
	return s.Remove()
}

func (c *Config) delDelegate(call *cni.Call, delegate cni.Object) error {
	plugin, inner := c.delegation(call, delegate, nil)
	// The bridge plugin removes these itself.
	if !isBridge(delegate) {
		if err := errors.Join(podrules.Remove(call.ID, cnistate.HostPortRules), bandwidth.RemoveRequested(inner)); err != nil {
			return err
		}
	}
	return plugin.Del(inner)
}

// ipamOf says where a delegate's addresses come from.
func ipamOf(delegate cni.Object) (ipam struct{ Type, DataDir string }) {
	_ = json.Unmarshal(delegate[delegate.Key("ipam")], &ipam) // What cannot be read names nothing.
	return ipam
}

// GC implements cni.Plugin.
func (Plugin) GC(call *cni.Call) error {
	c, err := readConfig(call)
	if err != nil {
		return err
	}
	all, err := cnistate.Delegates(c.DataDir)
	errs := []error{err, atomicfile.Sweep(c.DataDir)}
	var unowned []cnistate.Delegate
	for _, s := range all {
		id := s.ID
		if s.Config == nil {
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
	delegate := c.bestGuess(call)
	cni.Set(delegate, "cni.dev/valid-attachments", call.Valid)
	plugin, inner := c.delegation(call, delegate, nil)
	if err := errors.Join(append(errs, portmap.Plugin{}.GC(call), bandwidth.Plugin{}.GC(call), plugin.GC(inner))...); err != nil {
		return err
	}
	for _, s := range unowned {
		if err := s.Remove(); err != nil {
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
	plugin, inner := c.delegation(call, delegate, nil)
	return plugin.Status(inner)
}
