package guard

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"

	"twill/internal/linux/tc"
	"twill/internal/subsystem/policy/ruleset"
	"twill/subnet"
)

// programs are those for one set of subnets. An agent needs nothing from the
// last one to replace them.
type programs struct {
	bpfPrograms
	subnets [2]netip.Prefix
	oldest  *ebpf.Variable
}

func loadPrograms(subnets [2]netip.Prefix) (*programs, error) {
	spec, err := loadBpf()
	if err != nil {
		return nil, err
	}
	err = errors.Join(spec.Variables["unchecked"].Set(uint32(ruleset.UncheckedMark)), spec.Variables["isolated"].Set(uint32(ruleset.IsolatedMark)),
		spec.Variables["oldest_version"].Set(ruleset.FirstVersion))
	for family, name := range [...]string{subnet.IPv4: "gateway_v4", subnet.IPv6: "gateway_v6"} {
		if subnets[family].IsValid() {
			err = errors.Join(err, spec.Variables[name].Set(subnet.Gateway(subnets[family]).Addr().AsSlice()))
		}
	}
	if err != nil {
		return nil, err
	}
	var objects bpfObjects
	if err := spec.LoadAndAssign(&objects, nil); err != nil {
		return nil, fmt.Errorf("load the eBPF programs: %w; the agent needs the capability BPF", err)
	}
	return &programs{objects.bpfPrograms, subnets, objects.OldestVersion}, nil
}

// close leaves the programs attached.
func (p *programs) close() {
	if p != nil {
		_ = p.Close() // It only closes descriptors.
	}
}

func (p *programs) attach(attacher *tc.Attacher, device tc.Device, role Role) error {
	set := func(side tc.Side, program *ebpf.Program) error {
		if program == p.Pass && !attacher.Has(device, side) {
			return nil
		}
		return attacher.Attach(device, side, program)
	}
	ingress, egress := p.Pass, p.Pass
	switch role {
	case IsolatedPort:
		ingress, egress = p.FromIsolated, p.ToIsolated
	case OpenPort:
		egress = p.ToOther
	case Bridge:
		ingress = p.ToOther
	}
	if err := set(tc.Egress, egress); err != nil {
		return err
	}
	return set(tc.Ingress, ingress)
}
