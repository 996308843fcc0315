// Package bandwidth is the bandwidth plugin: it limits the rate of a pod's traffic
// with token buckets on the node's end of its veth pair.
package bandwidth

import (
	"cmp"
	"errors"
	"math"

	current "github.com/containernetworking/cni/pkg/types/100"

	"twill/internal/cni"
)

// Plugin is the bandwidth plugin.
type Plugin struct{ cni.Stateless }

// Limits are in bits a second, and their bursts in bits. Zero is no limit.
// Ingress is what the pod receives.
type Limits struct {
	IngressRate  uint64 `json:"ingressRate"`
	IngressBurst uint64 `json:"ingressBurst"`
	EgressRate   uint64 `json:"egressRate"`
	EgressBurst  uint64 `json:"egressBurst"`
}

// Config is the bandwidth plugin's configuration. Its own limits overrule the runtime's.
type Config struct{ *Limits }

// minBurst holds two packets of any size, in bits.
const minBurst = 8 * 128 << 10

// Requested reads the bandwidth capability of any plugin's call.
func Requested(call *cni.Call) (Limits, error) {
	config, err := cni.DecodeSome[struct {
		RuntimeConfig struct {
			Bandwidth Limits `json:"bandwidth"`
		} `json:"runtimeConfig"`
	}](call)
	l := config.RuntimeConfig.Bandwidth
	l.IngressBurst, l.EgressBurst = burstFor(l.IngressRate, l.IngressBurst), burstFor(l.EgressRate, l.EgressBurst)
	return l, cmp.Or(err, l.validate())
}

// burstFor chooses a burst if the runtime did not. A pod's annotations name none, so
// runtimes send the largest number that they can. Taken at its word, that would let
// hundreds of megabytes pass at any speed, and then queue as many.
func burstFor(rate, asked uint64) uint64 {
	if rate == 0 || asked < math.MaxInt32 {
		return asked
	}
	return min(asked, max(rate/10, minBurst))
}

func (l Limits) validate() error {
	return cmp.Or(validate("ingress", l.IngressRate, l.IngressBurst), validate("egress", l.EgressRate, l.EgressBurst))
}

func validate(direction string, rate, burst uint64) error {
	switch {
	case (rate == 0) != (burst == 0):
		return cni.Invalid(direction+"Rate", "needs %sBurst; set both or neither", direction)
	case rate != 0 && min(rate, burst) < 8:
		return cni.Invalid(direction+"Rate", "the rate and its burst are in bits, and must be at least 8")
	case burst/8 >= math.MaxUint32:
		return cni.Invalid(direction+"Burst", "%d bits is too much; stay under 4 GiB", burst)
	}
	return nil
}

func readLimits(call *cni.Call) (Limits, error) {
	c, err := cni.Decode[Config](call)
	if err := cmp.Or(err, call.RequirePrevious()); err != nil {
		return Limits{}, err
	}
	if c.Limits == nil {
		return Requested(call)
	}
	return *c.Limits, c.validate()
}

// Validate implements cni.Validator.
func (Plugin) Validate(call *cni.Call) error {
	_, err := readLimits(call)
	return err
}

// Add implements cni.Plugin.
func (p Plugin) Add(call *cni.Call) (*current.Result, error) {
	l, err := readLimits(call)
	if err != nil {
		return nil, err
	}
	if err := l.Apply(call, call.Previous); err != nil {
		return nil, errors.Join(err, p.Del(call))
	}
	return call.Previous, nil
}

// Del implements cni.Plugin. The queues on the veth go with it.
func (Plugin) Del(call *cni.Call) error { return Remove(call.ID) }

// Check implements cni.Plugin.
func (Plugin) Check(call *cni.Call) error {
	l, err := readLimits(call)
	if err != nil {
		return err
	}
	return l.Check(call)
}

// GC implements cni.Plugin.
func (Plugin) GC(call *cni.Call) error { return removeStale(call) }
