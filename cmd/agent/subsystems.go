package main

import (
	"twill/internal/subsystem"
	"twill/internal/subsystem/absentpods"
	"twill/internal/subsystem/bridgefilter"
	"twill/internal/subsystem/fastpath"
	"twill/internal/subsystem/firewall"
	"twill/internal/subsystem/forward"
	"twill/internal/subsystem/hostfirewall"
	"twill/internal/subsystem/hostports"
	"twill/internal/subsystem/masquerade"
	"twill/internal/subsystem/peerprobe"
	"twill/internal/subsystem/podbridge"
	"twill/internal/subsystem/policy/domains"
	"twill/internal/subsystem/policy/enforcer"
	"twill/internal/subsystem/rpfilter"
	"twill/internal/subsystem/subnetenv"
	"twill/internal/subsystem/sysctls"
	"twill/internal/subsystem/takeover"
	"twill/internal/subsystem/tunnelfilter"
)

// subsystems lists the parts of the node in the order in which a pass syncs them.
// Uninstall removes them in reverse. subnet.env comes last, so that no pod starts
// before the filters are in place.
func subsystems() []subsystem.Subsystem {
	table := new(firewall.Table)
	masquerading, forwarding := masquerade.New(table), forward.New()
	domainNames := new(domains.Subsystem)
	return []subsystem.Subsystem{
		sysctls.New(),
		bridgefilter.New(),
		rpfilter.New(),
		masquerading,
		tunnelfilter.New(table),
		absentpods.New(table),
		table,
		forwarding,
		takeover.New(masquerading, forwarding),
		hostfirewall.New(),
		enforcer.New(domainNames),
		domainNames,
		hostports.New(),
		podbridge.New(),
		fastpath.New(),
		peerprobe.New(),
		subnetenv.New(masquerading.Enabled),
	}
}
