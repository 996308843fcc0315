package main

import (
	"twill/internal/firewall"
	"twill/internal/subsystem"
	"twill/internal/subsystem/fastpath"
	"twill/internal/subsystem/hostports"
	"twill/internal/subsystem/podbridge"
	"twill/internal/subsystem/policy/enforcer"
	"twill/internal/subsystem/subnetenv"
	"twill/internal/subsystem/sysctls"
)

// subsystems lists the parts of the node in the order in which a pass syncs them.
// Uninstall removes them in reverse. subnet.env comes last, so that no pod starts
// before the filters are in place.
func subsystems() []subsystem.Subsystem {
	filter := new(firewall.Subsystem)
	return []subsystem.Subsystem{
		sysctls.New(),
		filter,
		new(enforcer.Subsystem),
		hostports.New(),
		podbridge.New(),
		fastpath.New(),
		subnetenv.New(filter.Masquerades),
	}
}
