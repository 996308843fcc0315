// Package tuning is the tuning plugin: it sets a pod's network sysctls, and
// settings of an interface that an earlier plugin made.
package tuning

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"

	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/vishvananda/netlink"

	"twill/internal/atomicfile"
	"twill/internal/cni"
	"twill/internal/cni/sandbox"
	"twill/internal/cnistate"
	"twill/internal/smallfile"
)

// defaultDataDir holds the settings that DEL puts back.
const defaultDataDir = "/run/cni/tuning"

// Plugin is the tuning plugin.
type Plugin struct{ cni.Stateless }

type settings struct {
	linkSettings
	Sysctl sysctlValues `json:"sysctl"`
}

// Config is the tuning plugin's configuration.
type Config struct {
	settings
	DataDir       string `json:"dataDir"`
	RuntimeConfig struct {
		MAC string `json:"mac"`
	} `json:"runtimeConfig"`
	// Args overrules the rest.
	Args struct {
		CNI settings `json:"cni"`
	} `json:"args"`
}

// A backup holds an interface's settings from before ADD, and whose they are.
type backup struct {
	linkSettings
	Owner cnistate.ID `json:"twill/attachment"`
}

func readSettings(call *cni.Call) (linkSettings, []sysctl, error) {
	c, err := cni.Decode[Config](call)
	if err := cmp.Or(err, call.RequirePrevious()); err != nil {
		return linkSettings{}, nil, err
	}
	args := c.Args.CNI
	mac, err := cni.ParseMAC(c.MAC, call.Args["MAC"], c.RuntimeConfig.MAC, args.MAC)
	if err != nil {
		return linkSettings{}, nil, err
	}
	// Unlike the other keys, "promisc": false asks for nothing.
	if promisc := cmp.Or(args.Promisc, c.Promisc); promisc != nil && !*promisc {
		args.Promisc, c.Promisc = nil, nil
	}
	link := linkSettings{
		MAC: mac.String(), MTU: cmp.Or(args.MTU, c.MTU), Promisc: cmp.Or(args.Promisc, c.Promisc),
		Allmulti: cmp.Or(args.Allmulti, c.Allmulti), TxQLen: cmp.Or(args.TxQLen, c.TxQLen),
	}
	values := map[string]string{}
	maps.Copy(values, c.Sysctl)
	maps.Copy(values, args.Sysctl)
	sysctls, err := readSysctls(values, call.IfName)
	return link, sysctls, err
}

// Validate implements cni.Validator.
func (Plugin) Validate(call *cni.Call) error {
	_, _, err := readSettings(call)
	return err
}

func dataDir(call *cni.Call) (string, error) {
	c, err := cni.DecodeSome[struct {
		DataDir string `json:"dataDir"`
	}](call)
	return cmp.Or(c.DataDir, defaultDataDir), err
}

func backupPath(call *cni.Call) (string, error) {
	dir, err := dataDir(call)
	return filepath.Join(dir, call.Container+"_"+call.IfName+".json"), err
}

// forEach works on the pod's sysctls, for which it needs no interface.
func forEach(call *cni.Call, sysctls []sysctl, do func(sysctl) error) error {
	pod, err := sandbox.Open(call.Netns)
	if err != nil {
		return err
	}
	defer pod.Close()
	return pod.Do(func() error {
		for _, s := range sysctls {
			if err := do(s); err != nil {
				return err
			}
		}
		return nil
	})
}

// Add implements cni.Plugin.
func (p Plugin) Add(call *cni.Call) (*current.Result, error) {
	wanted, sysctls, err := readSettings(call)
	if err != nil {
		return nil, err
	}
	if err := forEach(call, sysctls, sysctl.set); err != nil || wanted == (linkSettings{}) {
		return call.Previous, err
	}
	path, err := backupPath(call)
	if err != nil {
		return nil, err
	}
	err = sandbox.WithLink(call.Netns, call.IfName, func(pod *sandbox.Sandbox, link netlink.Link) error {
		if err := atomicfile.WriteJSONUnsynced(path, backup{wanted.current(link), call.ID}); err != nil {
			return err
		}
		if err := wanted.apply(pod.Handle, link); err != nil {
			return err
		}
		return recordMAC(call.ID, wanted.MAC)
	})
	if err != nil {
		return nil, errors.Join(err, p.Del(call))
	}
	if inner, _ := call.PodInterface(call.Previous); inner != nil {
		inner.Mac, inner.Mtu = cmp.Or(wanted.MAC, inner.Mac), cmp.Or(wanted.MTU, inner.Mtu)
	}
	return call.Previous, nil
}

// recordMAC keeps the agent's record of a pod true.
func recordMAC(id cnistate.ID, mac string) error {
	record, found, err := cnistate.LoadAttachment(id)
	if !found || mac == "" {
		return err
	}
	record.MAC = mac
	return cnistate.SaveAttachment(record)
}

// Del implements cni.Plugin. The interface may outlive the pod, if it is a
// device that the node lent.
func (Plugin) Del(call *cni.Call) error {
	path, err := backupPath(call)
	if err != nil {
		return err
	}
	old, found, err := smallfile.ReadJSON[backup](path)
	if found {
		err = sandbox.WithLinkIfPresent(call.Netns, call.IfName, func(pod *sandbox.Sandbox, link netlink.Link) error {
			// Failing here would keep the earlier plugins from ever releasing the pod.
			_ = old.apply(pod.Handle, link)
			return nil
		})
	}
	if err != nil {
		return err
	}
	return atomicfile.Remove(path)
}

// Check implements cni.Plugin.
func (Plugin) Check(call *cni.Call) error {
	wanted, sysctls, err := readSettings(call)
	if err != nil {
		return err
	}
	if err := forEach(call, sysctls, sysctl.verify); err != nil || wanted == (linkSettings{}) {
		return err
	}
	return sandbox.WithLink(call.Netns, call.IfName, func(_ *sandbox.Sandbox, link netlink.Link) error {
		if found := wanted.current(link); found.String() != wanted.String() {
			return fmt.Errorf("the pod's interface %s has %s, not %s", call.IfName, found, wanted)
		}
		return nil
	})
}

// GC implements cni.Plugin.
func (p Plugin) GC(call *cni.Call) error {
	dir, err := dataDir(call)
	if err != nil {
		return err
	}
	paths, err := smallfile.List(dir)
	errs := []error{err, atomicfile.Sweep(dir)}
	for _, path := range paths {
		old, _, err := smallfile.ReadJSON[backup](path)
		if call.Stale(old.Owner) {
			err = atomicfile.Remove(path)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}
