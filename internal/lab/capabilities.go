package lab

import "slices"

// SetCapability gives an agent one more capability than the manifest does, or takes one, from its next start.
// An agent of an etcd cluster has no manifest, so this is not for those.
func (p *Process) SetCapability(capability int, granted bool) {
	p.capabilities = slices.DeleteFunc(slices.Clone(p.capabilities), func(c int) bool { return c == capability })
	if granted {
		p.capabilities = append(p.capabilities, capability)
	}
}
