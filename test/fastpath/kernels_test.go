//go:build kernels

package fastpath_test

import (
	"cmp"
	"os"
	"testing"
	"time"

	"twill/internal/lab"
	"twill/internal/lab/vm"
)

// onEtcd matches the tests that need no API server, which emulation can't afford.
const onEtcd = "^Test(Established|FlowsWithin|BothPaths|Congestion|Batched|OnlyWhat|OnlyAFlows|TheDevice|APodsAddress|APodGets|AFirewall|" +
	"TheUnderlay|TheTunnelsIDs|ThePaths|ABusy|AnIdle|Connections|CloseAnd|Upgrade|Programs|Bandwidth|OtherPrograms|AFullTable|" +
	"ShortConnections|FramesAre|ARuleAbout|OnlyAPeers|ATunnelWithout|WhatIPsec|APortThat|AYoung|AShort|Answers|ALate|BusyConnections|ANode|" +
	"AQuota|AnAction|ConntrackHas|TrafficControl|AConnectionWhose|AUDPFlow)"

func TestOnDebiansKernels(t *testing.T) {
	for _, kernel := range vm.Kernels {
		t.Run(string(kernel), func(t *testing.T) {
			t.Parallel()
			vm.RunTests(t, kernel, cmp.Or(os.Getenv("GUEST_RUN"), onEtcd))
		})
	}
}

// This one is here because not every machine's own kernel has ESP.
func TestWhatIPsecDecryptsOpensNoWayInTheClear(t *testing.T) {
	t.Parallel()
	p := newPair(t, lab.Options{})
	from, to := p.nodes[0].IP(lab.IPv4), p.nodes[1].IP(lab.IPv4)
	for i, direction := range []string{"out", "in"} {
		p.nodes[i].Sh(`ip xfrm state add src %[1]s dst %[2]s proto esp spi 256 mode tunnel enc cipher_null ""
			ip xfrm policy add src %[1]s dst %[2]s proto udp dport 8472 dir %[3]s tmpl src %[1]s dst %[2]s proto esp mode tunnel`, from, to, direction)
	}
	c := startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	// The replies travel in the clear.
	waitFast(t, c.LocalAddr(), 1, p.nodes...)
	c.waitEchoes(300)
	c.wantNoLoss()

	c = startChat(t, p.client, "udp", p.server.Echo(lab.IPv4))
	c.waitFast(p.nodes[1])
	c.waitEchoes(300)
	p.nodes[0].Sh("ip xfrm policy flush")
	inTheClear := time.Since(began)
	c.waitUnanswered()
	if late := time.Duration(c.lastAnswered.Load()) - inTheClear; late > 0 {
		t.Errorf("packets in the clear passed IPsec's policy for %s", late)
	}
}
